"""What must not grow with the input: the time to the first commit, and memory."""

import statistics
import time
from pathlib import Path

from blake3 import blake3

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note, require_answers
from benchmarks.scale.gauges import PeakMemory
from benchmarks.scale.processes import Host, wait_until

COMMIT_SECONDS = 1  # a longer wait would be most of both figures
TRIALS = 3
FIRST_COMMIT_CASES = {
    "with instant workers that are already up": True,  # so no start-up hides a delay
    "with real stages on the local cluster": False,
}
LARGE_CELL_BYTES = 2_200_000


def first_commit(bench: Bench) -> None:
    few, many = map(bench.scaled, (100_000, 10_000_000))
    inputs = {rows: data.in_parquet(bench.folder, rows, data.thumbnail) for rows in (few, many)}
    one_row = data.in_parquet(bench.folder, 1, data.thumbnail)
    for case, instant in FIRST_COMMIT_CASES.items():
        host = Host(bench.folder, instant=instant)
        with host:  # compiles the modules, and fills the host's cache
            host.run(one_row, bench.new_output()).finish()
        seconds = {}
        for rows, file in inputs.items():
            trials = [_seconds_to_first_part(bench, host, file, instant) for _ in range(TRIALS)]
            seconds[rows] = statistics.median(trials)
            shown = ", ".join(f"{trial:.1f} s" for trial in trials)
            note(f"{rows:,} rows, with commit_seconds {COMMIT_SECONDS}: {shown}")
        later = seconds[many] / seconds[few]
        figure = f"first commit, from {few:,} rows to {many:,}, {case}: {later:.2f}x later"
        bench.verdict(figure, "2x", later <= 2)


def _seconds_to_first_part(bench: Bench, host: Host, file: Path, starts_cluster: bool) -> float:
    """From the command's start. The run is then killed."""
    output = bench.new_output()
    with host:
        scheduler = host.start_cluster() if starts_cluster else None
        keys = {"commit_seconds": COMMIT_SECONDS, "store": bench.new_folder()}
        run = host.run(file, output, scheduler=scheduler, **keys)
        wait_until(lambda: not run.is_running or any(output.glob("*.parquet")), seconds=3600)
        seconds = time.perf_counter() - run.started
        if not run.is_running:
            run.finish()
    if not any(row["response"] for row in data.read_rows(output)):
        raise SystemExit("The first commit has no answer.")
    return seconds


def driver_memory(bench: Bench) -> None:
    """On the local cluster, where the driver also holds the scheduler."""
    peaks = {}
    for rows in map(bench.scaled, (1_000_000, 10_000_000)):
        file = data.in_parquet(bench.folder, rows, data.thumbnail)
        data.require_space(bench.folder, rows * 1500)  # for the output and the scratch tables
        output = bench.new_output()
        with Host(bench.folder) as host:
            run = host.run(file, output)
            memory = PeakMemory([run])
            run.finish(memory.sample)
        require_answers(output, rows, data.thumbnail)
        peaks[rows] = memory.mib[run]
        note(
            f"{rows:,} rows: {peaks[rows]:.0f} MiB resident, {rows / run.seconds:,.0f} rows/s, "
            f"{run.cpu_seconds / rows * 1e6:.0f} us of the driver's CPU a row"
        )
    few, many = peaks
    larger = peaks[many] / peaks[few]
    figure = f"driver's memory, from {few:,} rows to {many:,}: {larger:.2f}x"
    bench.verdict(figure, "1.3x", larger <= 1.3)


def row_group(bench: Bench) -> None:
    """Arrow reads a page at a time, and pyarrow ends one only after a batch of 1,024 cells."""
    peak = _row_group_mib(bench, page_cells=1)
    figure = f"a row group with a page for each cell: {peak:.0f} MiB in the largest process"
    bench.verdict(figure, "1536 MiB", peak < 1536)
    note(f"with pages of 1,024 cells: {_row_group_mib(bench, page_cells=1024):.0f} MiB")


def _row_group_mib(bench: Bench, page_cells: int) -> float:
    def picture(number: int) -> bytes:
        return data.photo(number) + blake3(number.to_bytes(8)).digest(padding)

    def cell(number: int) -> dict[str, object]:
        return {"bytes": picture(number), "path": f"{number}.jpg"}

    padding = LARGE_CELL_BYTES - data.PHOTO_BYTES
    rows = bench.scaled(1000)
    size = rows * LARGE_CELL_BYTES
    data.require_space(bench.folder, 2 * size)
    file = data.write_table(bench.folder / "large.parquet", rows, cell, rows, page_cells)
    output = bench.new_output()
    with Host(bench.folder) as host:
        run = host.run(file, output, scheduler=host.start_cluster())
        memory = PeakMemory(host.processes)
        run.finish(memory.sample)
    require_answers(output, rows, picture)
    scheduler, decoder, replica, driver = memory.mib.values()
    note(
        f"MiB resident: driver {driver:.0f}, decode worker {decoder:.0f}, "
        f"model worker {replica:.0f}, scheduler {scheduler:.0f}"
    )
    return max(memory.mib.values())
