"""Runs one engine on one workload, as a process of its own."""

import ctypes.util
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.measure import measure
from mmbatch.models.hardware import choose_placement

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Timing:
    steady: float  # seconds after start-up, with reading and decoding
    whole: float
    mib: float  # the peak over all its processes, with shared pages once
    responses: list[Any]
    report: dict[str, Any] = field(default_factory=dict)


def run_mmbatch(job: Path, folder: Path, *settings: str, **environment: str) -> Timing:
    """The store is the folder's `store`, unless a setting names another."""
    settings = (
        f"output={folder / 'out'}",
        f"store={folder / 'store'}",
        "progress=false",
        *settings,
    )
    flags = [word for setting in settings for word in ("--set", setting)]
    taken = measure([sys.executable, "-m", "mmbatch", "run", job, *flags], environment)
    report = json.loads((folder / "out" / "_mmbatch" / "report.json").read_text())
    responses = pq.read_table(folder / "out").sort_by("row_index")["response"].to_pylist()
    steady = report["seconds"]["total"] - report["seconds"]["startup"]
    return Timing(steady, taken.seconds, taken.shared_once_mib, responses, report)


def run_transformers(job: Path, folder: Path) -> Timing:
    return _run_peer([sys.executable, HERE / "plain_transformers.py", job, folder], folder, {})


def run_vllm(python: Path, job: Path, folder: Path, *flags: object) -> Timing:
    """In the hardware's fastest float type: emulated bfloat16 would slow it fourfold.

    What it compiles stays in its usual cache from one run to the next, as it does for a user.
    """
    command = [python, HERE / "vllm_peer.py", job, folder, "--dtype", choose_placement().precision]
    environment = vllm_environment(python) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return _run_peer([*command, *flags], folder, environment)


def run_faster_whisper(python: Path, model: Path | None, job: Path, folder: Path) -> Timing:
    script = HERE / "long_speech" / "faster_whisper_peer.py"
    command = [python, script, job, folder, "--threads", os.cpu_count()]
    if model:
        command += ["--model", model]
    return _run_peer(command, folder, {"ORT_DISABLE_TELEMETRY": "1"})


def vllm_environment(python: Path) -> dict[str, str]:
    openmp = python.parent.parent / "lib" / "libiomp5.so"
    preloaded = [ctypes.util.find_library("tcmalloc_minimal"), openmp.exists() and str(openmp)]
    return {
        "LD_PRELOAD": ":".join(filter(None, preloaded)),
        "OMP_NUM_THREADS": str(os.cpu_count()),
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def _run_peer(command: list[object], folder: Path, environment: dict[str, str]) -> Timing:
    taken = measure(command, environment)
    responses = pq.read_table(folder / "answers.parquet")["response"].to_pylist()
    steady = json.loads((folder / "steady.json").read_text())
    return Timing(steady, taken.seconds, taken.shared_once_mib, responses)
