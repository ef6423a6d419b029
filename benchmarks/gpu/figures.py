"""What the benchmark prints of a run, beside the targets."""

from collections.abc import Iterator
from typing import Any

from benchmarks.judging.targets import verdict
from benchmarks.limit import needed_flop

LEAST_BUSY = 0.85
MOST_TIMES_LIMIT = 1.6
LEAST_UNDER_GRAPHS = 0.8
LEAST_TIMES_TRANSFORMERS = 4


def steady_seconds(report: dict[str, Any]) -> float:
    """After start-up. The encoder's loading and the graphs' capture are part of it."""
    return report["seconds"]["total"] - report["seconds"]["startup"]


def rows_a_second(report: dict[str, Any]) -> float:
    return report["rows_answered"] / steady_seconds(report)


def of_run(report: dict[str, Any], busy: float | None, flop_a_second: float) -> Iterator[str]:
    steady = steady_seconds(report)
    rows = report["rows_answered"]
    yield (
        f"  mmbatch: {rows_a_second(report):.1f} rows/s; {rows} of {report['rows']} rows in "
        f"{steady:.1f} s, after {report['seconds']['startup']:.1f} s to start; "
        f"{report['prompt_tokens'] / rows:.0f} tokens in and {report['output_tokens'] / rows:.0f} "
        "out for each"
    )
    if busy is None:
        yield "  device busy: not measured"
    else:
        yield verdict(f"device busy: {busy:.2f}", busy >= LEAST_BUSY, LEAST_BUSY)
    ratio = steady * flop_a_second / needed_flop(report)
    yield verdict(f"mmbatch / the limit: {ratio:.2f}x", ratio <= MOST_TIMES_LIMIT, MOST_TIMES_LIMIT)
    if report.get("steps") and "graph_steps" in report:
        share = report["graph_steps"] / report["steps"]
        figure = f"steps under graphs: {share:.2f} of {report['steps']}"
        yield verdict(figure, share >= LEAST_UNDER_GRAPHS, LEAST_UNDER_GRAPHS)
    stages = ", ".join(f"{name} {one:.1f}" for name, one in report["bottleneck"]["seconds"].items())
    yield f"  seconds: {stages}; {report['decode_workers']} decode workers"
    kernels = ", ".join(f"{name} {'+'.join(used)}" for name, used in report["kernels"].items())
    yield f"  kernels: {kernels}"


def of_peer(peer: str, result: dict[str, float], report: dict[str, Any] | None) -> Iterator[str]:
    rate = result["rows"] / result["seconds"]
    yield f"  {peer}: {rate:.1f} rows/s; {result['rows']} rows in {result['seconds']:.1f} s"
    if not report:
        return
    ratio = rows_a_second(report) / rate
    figure = f"mmbatch / {peer}: {ratio:.2f}x the rows a second"
    if peer == "transformers":
        yield verdict(figure, ratio >= LEAST_TIMES_TRANSFORMERS, LEAST_TIMES_TRANSFORMERS)
    else:
        yield f"  {figure}"
