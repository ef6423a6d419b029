"""Times mmbatch and its peers on the workloads: back to back, in turn, and from empty caches."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.contenders import Timing
from benchmarks.limit import needed_flop, product_rate
from benchmarks.workloads import NAMES, Contender, contenders_of, targets_of
from mmbatch.jobs.cli.demo_data import write_demo
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.kernels.native.build import library

LIMIT_TARGET = 1.3
MOST_POINTS_LOST = 1.5


def compare(name: str, contenders: dict[str, Contender], rounds: int) -> Iterator[str]:
    timings: dict[str, list[Timing]] = {label: [] for label in contenders}
    rates = [product_rate()]
    for _ in range(rounds):
        for label, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                timings[label].append(contender(Path(folder)))
            rates.append(product_rate())

    def typical(label: str, measure: str) -> float:
        return median(getattr(timing, measure) for timing in timings[label])

    first = next(iter(timings.values()))[0]
    flop, report = needed_flop(first.report), first.report
    limit = flop and flop / median(rates)
    yield (
        f"{name}: {report['device']}, {report['precision']}; medians of {rounds}; products at "
        f"{median(rates) / 1e9:.0f} GFLOP/s ({min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f})"
        + (f"; the limit is {limit:.1f} s" if limit else "")
    )
    yield f"  {'':18} steady s         range  whole s  peak MiB  x limit  answers as the first's"
    for label, (timing, *_) in timings.items():
        steady, whole, mib = (typical(label, one) for one in ("steady", "whole", "mib"))
        same = sum(a == b for a, b in zip(timing.responses, first.responses, strict=True))
        each = [one.steady for one in timings[label]]
        spread = f"{min(each):.1f}-{max(each):.1f}"
        yield (
            f"  {label:18} {steady:8.1f} {spread:>13} {whole:8.1f} {mib:9.0f} "
            f"{f'{steady / limit:.2f}' if limit else '':>8}  {same}/{len(first.responses)}"
        )
    for ours, theirs, measure, wanted in targets_of(name):
        if ours in timings and theirs in timings:
            ratio = typical(theirs, measure) / typical(ours, measure)
            yield verdict(f"{measure}, {theirs} / {ours}: {ratio:.2f}x", ratio >= wanted, wanted)
    if limit and name in NAMES[:3]:
        ratio = typical("mmbatch", "steady") / limit
        yield verdict(f"mmbatch / the limit: {ratio:.2f}x", ratio <= LIMIT_TARGET, LIMIT_TARGET)
    for label, (timing, *_) in timings.items() if "accuracy" in report else ():
        lost = 100 * (report["accuracy"] - timing.report["accuracy"])
        figure = f"{label}: {timing.report['right']} right, {lost:.2f} points below float32"
        yield verdict(figure, lost <= MOST_POINTS_LOST, MOST_POINTS_LOST)


def verdict(figure: str, is_met: bool, target: float) -> str:
    return f"  {figure}; target {target:.3g}: {'met' if is_met else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="NAME.yaml jobs; else the demo's")
    parser.add_argument("--only", nargs="+", default=NAMES, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="of an environment with vLLM")
    parser.add_argument("--transformers", action="store_true", help="time it on photos too")
    args = parser.parse_args()
    library()  # no side is timed compiling this, or downloading
    if not args.vllm:
        print("Without --vllm, its targets are left out.")
    for name in args.only if args.folder else ["demo"]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.folder or write_demo(Path(scratch) / "drawn").parent
            job_file = folder / f"{name.replace('scattered', 'questions')}.yaml"
            if not job_file.exists():
                print(f"{name} is left out, since there is no {job_file}.")
                continue
            job = load_job(job_file, {})
            find_checkpoint(job.model, job.revision)
            plain = args.transformers or not args.vllm
            contenders = contenders_of(name, folder, Path(scratch), args.vllm, plain)
            # Accuracy is the same in every round.
            for line in compare(name, contenders, 1 if name == "accuracy" else args.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
