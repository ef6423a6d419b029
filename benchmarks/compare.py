"""Times mmbatch and its peers on the workloads: back to back, in turn, and from empty caches."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.judging.targets import Timings, equal_answers, typical, verdicts
from benchmarks.limit import needed_flop, product_rate
from benchmarks.measure import CommandFailed
from benchmarks.workloads import (
    CONTENDERS,
    LINE_UPS,
    Contender,
    Peers,
    contender,
    job_file_of,
    line_up,
)
from mmbatch.jobs.cli.demo_data import write_demo
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.kernels.native.build import library


def compare(
    name: str, contenders: dict[str, Contender], rounds: int, scratch: Path
) -> Iterator[str]:
    """Each run's figures come as it ends, so an interruption loses only the run in progress.

    A contender's last round stays in `scratch`, in a folder of its name.
    """
    timings: Timings = {label: [] for label in contenders}
    rates = [product_rate()]
    for number in range(1, rounds + 1):
        for label, run in contenders.items():
            shutil.rmtree(scratch / label, ignore_errors=True)
            (scratch / label).mkdir(parents=True)
            timing = run(scratch / label)
            timings[label].append(timing)
            rates.append(product_rate())
            yield (
                f"{name}, round {number}, {label}: {timing.steady:.1f} s steady, "
                f"{timing.whole:.1f} s whole, {timing.mib:.0f} MiB; "
                f"then products at {rates[-1] / 1e9:.0f} GFLOP/s"
            )
    heading = (
        f"{name}: medians of {rounds}; products at {median(rates) / 1e9:.0f} GFLOP/s "
        f"({min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f})"
    )
    limit = None
    if "mmbatch" in timings:
        report = timings["mmbatch"][0].report
        heading += f"; mmbatch on {report['device']} in {report['precision']}"
        flop = needed_flop(report)
        if flop:
            limit = flop / median(rates)
            heading += f"; the limit is {limit:.1f} s"
    yield heading
    yield from _table(timings, limit)
    yield from verdicts(name, timings, limit)


def _table(timings: Timings, limit: float | None) -> Iterator[str]:
    first = next(iter(timings.values()))[0]
    yield f"  {'':18} steady s         range  whole s  peak MiB  x limit  answers as the first's"
    for label, rounds in timings.items():
        steady, whole, mib = (typical(rounds, one) for one in ("steady", "whole", "mib"))
        each = [one.steady for one in rounds]
        spread = f"{min(each):.1f}-{max(each):.1f}"
        times_limit = f"{steady / limit:.2f}" if limit else ""
        yield (
            f"  {label:18} {steady:8.1f} {spread:>13} {whole:8.1f} {mib:9.0f} {times_limit:>8}  "
            f"{equal_answers(rounds[0], first)}/{len(first.responses)}"
        )


def run_workload(name: str, folder: Path, scratch: Path, args: argparse.Namespace) -> None:
    job_file = job_file_of(name, folder)
    if not job_file.exists():
        print(f"{name} is left out, since there is no {job_file}.")
        return
    job = load_job(job_file, {})
    find_checkpoint(job.model, job.revision)
    peers = Peers(args.vllm, args.faster_whisper, args.faster_whisper_model)
    labels = [*(args.contenders or line_up(name))]
    if args.transformers or not (args.vllm or args.contenders):
        labels.append("transformers")
    contenders = {}
    for label in dict.fromkeys(labels):
        run = contender(name, label, folder, scratch / "caches", peers)
        if run:
            contenders[label] = run
    if not contenders:
        print(f"{name} is left out, since none of the contenders can run it.")
        return
    rounds = 1 if name == "accuracy" else args.rounds  # it is the same in every round
    for line in compare(name, contenders, rounds, scratch):
        print(line, flush=True)
    if name == "unique" and "int8-full" in contenders:
        # In a process of its own, whose memory and threads are gone before the next timing.
        command = [sys.executable, "-m", "benchmarks.judging.perplexity", job_file]
        if subprocess.call([*command, "--store", scratch / "int8-full" / "store"]):
            raise CommandFailed("The perplexity could not be measured.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="NAME.yaml jobs; else the demo's")
    add("--only", nargs="+", default=list(LINE_UPS), metavar="NAME")
    add("--contenders", nargs="+", choices=CONTENDERS, help="in place of each workload's own")
    add("--transformers", action="store_true", help="time it on photos too")
    add("--rounds", type=int, default=3)
    add("--vllm", type=Path, metavar="PYTHON", help="of an environment with vLLM")
    add("--faster-whisper", type=Path, metavar="PYTHON", help="of one with faster-whisper")
    add("--faster-whisper-model", type=Path, metavar="FOLDER", help="in place of its download")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    library()  # no side is timed compiling this, or downloading
    if not args.vllm:
        print("Without --vllm, its targets are left out.")
    if not args.faster_whisper:
        print("Without --faster-whisper, its target is left out.")
    failed = []
    for name in args.only if args.folder else ["demo"]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.folder or write_demo(Path(scratch) / "drawn").parent
            try:
                run_workload(name, folder, Path(scratch), args)
            except CommandFailed as failure:
                print(failure, flush=True)
                failed.append(name)
    if failed:
        raise SystemExit(f"These workloads were not finished: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
