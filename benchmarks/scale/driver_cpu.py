"""The driver's CPU time for each row: the slope between a small and a large input."""

from pathlib import Path

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note, require_answers
from benchmarks.scale.processes import RELEASE, ROOT, Host

ROWS = (2_000, 22_000)
CLUSTERS = {
    "with a scheduler and two workers beside it": True,
    "on the local cluster, whose scheduler it holds": False,
}


def driver_cpu(bench: Bench) -> None:
    for form, write in data.FORMS.items():
        inputs = {rows: write(bench.folder, rows, data.photo) for rows in map(bench.scaled, ROWS)}
        for cluster, is_separate in CLUSTERS.items():
            before = _row_seconds(bench, bench.release, inputs, is_separate)
            now = _row_seconds(bench, ROOT, inputs, is_separate)
            bench.verdict(
                f"driver's CPU, photos {form}, {cluster}: {now * 1e6:.0f} us a row, "
                f"{now / before:.2f} of {RELEASE}'s {before * 1e6:.0f} us",
                "0.20",
                0 < now <= before / 5,
            )


def _row_seconds(bench: Bench, tree: Path, inputs: dict[int, Path], is_separate: bool) -> float:
    seconds = {}
    with Host(bench.folder, tree) as host:
        scheduler = host.start_cluster() if is_separate else None
        few, many = inputs
        # The first run also compiles the tree's modules, and hashes the model.
        host.run(inputs[few], bench.new_output(), scheduler=scheduler, limit=1).finish()
        for rows, file in inputs.items():
            output = bench.new_output()
            run = host.run(file, output, scheduler=scheduler).finish()
            require_answers(output, rows, data.photo)
            seconds[rows] = run.cpu_seconds
            name = "today" if tree == ROOT else RELEASE
            note(f"{name}, {rows:,} rows: {run.cpu_seconds:.2f} s of CPU in {run.seconds:.1f} s")
    return (seconds[many] - seconds[few]) / (many - few)
