"""Times `mmbatch run` on one GPU, beside the limit, batched transformers and vLLM."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import figures
from benchmarks.gpu.budget import Budget
from benchmarks.gpu.busy import BusySamples
from benchmarks.gpu.models import SHAPES
from benchmarks.gpu.workload import write_lines
from benchmarks.limit import product_rate
from mmbatch.models.hardware import visible_gpus

# The most seconds for each part of a model. On an H100, those of both models should take about
# 400 s in all. vLLM comes last, and gets what is left of `--seconds`.
BUILD_SECONDS = 100
WARM_UP_SECONDS = 100
RUN_SECONDS = 130
PEER_SECONDS = {"transformers": 90, "vLLM": 600}
WARM_UP_ROWS = 64
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


class ModelBench:
    """One model's parts. Each is a process of its own, and so has the whole GPU."""

    def __init__(self, name: str, folder: Path, lines: Path, budget: Budget) -> None:
        self.name = name
        self.report: dict[str, Any] | None = None
        self._folder = folder
        self._model = folder / "model"
        self._lines = lines
        self._budget = budget

    def build(self, *, small: bool) -> bool:
        command = [sys.executable, "-m", "benchmarks.gpu.models", self.name, self._model]
        return self._budget.run("weights", command + ["--small"] * small, BUILD_SECONDS)

    def warm_up(self, settings: list[str]) -> None:
        """Triton compiles each kernel once for a machine, which a short run should not pay for."""
        self._run("warm-up", [*settings, f"limit={WARM_UP_ROWS}"], WARM_UP_SECONDS)

    def measure(self, settings: list[str], gpu: str | None, flop_a_second: float) -> None:
        """A run that is stopped counts with the rows that it answered."""
        with closing(BusySamples(gpu)) as samples:
            report_file = self._run("run", settings, RUN_SECONDS)
        if not report_file.exists():
            return
        report = json.loads(report_file.read_text())
        if report["rows_answered"]:
            self.report = report
            end = report_file.stat().st_mtime
            steady = figures.steady_seconds(report)
            _show(figures.of_run(report, samples.share(end - steady, end), flop_a_second))
            later = samples.share(end - steady / 2, end)
            if later is not None:
                _show([f"  device busy in the second half, with all loaded: {later:.2f}"])

    def compare(self, peer: str, python: Path | str) -> None:
        result = self._folder / f"{peer}.json"
        script = Path(__file__).with_name("peers.py")
        # -P keeps this folder's modules from shadowing libraries.
        command = [python, "-P", script, peer, self._model, self._lines, result]
        if self._budget.run(peer, command, PEER_SECONDS[peer]):
            _show(figures.of_peer(peer, json.loads(result.read_text()), self.report))

    def _run(self, title: str, settings: list[str], seconds: float) -> Path:
        """From an empty store. Returns where its report should be."""
        output = self._folder / title
        store = self._folder / "store"
        job = self._folder / "job.yaml"
        keys = {"input": self._lines, "model": self._model, "output": output, "store": store}
        job.write_text(json.dumps(keys | {"progress": False}, default=str))
        flags = [word for setting in settings for word in ("--set", setting)]
        self._budget.run(title, [sys.executable, "-m", "mmbatch", "run", job, *flags], seconds)
        shutil.rmtree(store, ignore_errors=True)
        return output / "_mmbatch" / "report.json"


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--rows", type=int, help="3,072; without a GPU, 8")
    parser.add_argument("--seconds", type=float, default=560, help="for the whole benchmark")
    parser.add_argument("--set", action="append", default=[], help="a job's KEY=VALUE")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="of an environment with vLLM")
    parser.add_argument("--allow-cpu", action="store_true", help="without a GPU, use tiny shapes")
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> None:
    args = _arguments(words)
    gpu = next(iter(visible_gpus()), None)
    if not (gpu or args.allow_cpu):
        raise SystemExit("torch sees no GPU. --allow-cpu tries the benchmark itself.")
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    budget = Budget(args.seconds, ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": first_visible})
    flop_a_second = product_rate()
    torch.cuda.empty_cache()
    device = torch.cuda.get_device_name() if gpu else "CPU, with tiny shapes"
    _show([f"{device}; torch {torch.__version__}; products at {flop_a_second / 1e12:.3g} TFLOP/s"])
    vllm = args.vllm
    if not vllm and find_spec("vllm"):
        vllm = sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        rows, size = (3072, (640, 480)) if gpu else (8, (112, 84))
        lines = write_lines(Path(scratch) / "photos", args.rows or rows, size)
        built = []
        for name in args.models:
            _show([name])
            bench = ModelBench(name, Path(scratch) / name, lines, budget)
            if not bench.build(small=not gpu):
                continue
            built.append(bench)
            if gpu:
                bench.warm_up(args.set)
            bench.measure(args.set, gpu, flop_a_second)
            bench.compare("transformers", sys.executable)
        if vllm:
            for bench in built:
                _show([bench.name])
                bench.compare("vLLM", vllm)
        else:
            _show(["vLLM is not installed here, and --vllm names no other Python."])
    if sum(bench.report is not None for bench in built) < len(args.models):
        raise SystemExit("Not every model was measured.")


if __name__ == "__main__":
    main()
