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
LARGE_CELL_BYTES = 2_200_000


def first_commit(bench: Bench) -> None:
    seconds = {}
    with Host(bench.folder) as host:
        one_row = data.in_parquet(bench.folder, 1, data.thumbnail)
        host.run(one_row, bench.new_output(), scheduler="inline").finish()  # compiles the modules
    for rows in map(bench.scaled, (100_000, 10_000_000)):
        file = data.in_parquet(bench.folder, rows, data.thumbnail)
        trials = [_seconds_to_first_part(bench, file, rows) for _ in range(TRIALS)]
        seconds[rows] = statistics.median(trials)
        shown = ", ".join(f"{trial:.1f} s" for trial in trials)
        note(f"{rows:,} rows, with commit_seconds {COMMIT_SECONDS}: {shown}")
    few, many = seconds
    later = seconds[many] / seconds[few]
    figure = f"first commit, from {few:,} rows to {many:,}: {later:.2f}x later"
    bench.verdict(figure, "2x", later <= 2)


def _seconds_to_first_part(bench: Bench, file: Path, rows: int) -> float:
    """From the command's start. The workers are up before it, so their start hides nothing."""
    output = bench.new_output()
    with Host(bench.folder) as host:
        run = host.run(file, output, scheduler=host.start_cluster(), commit_seconds=COMMIT_SECONDS)
        wait_until(lambda: not run.is_running or any(output.glob("*.parquet")), seconds=3600)
        seconds = time.perf_counter() - run.started
        if not run.is_running:
            run.finish()
            require_answers(output, rows, data.thumbnail)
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
    def picture(number: int) -> bytes:
        return data.photo(number) + blake3(number.to_bytes(8)).digest(padding)

    def cell(number: int) -> dict[str, object]:
        return {"bytes": picture(number), "path": f"{number}.jpg"}

    padding = LARGE_CELL_BYTES - data.PHOTO_BYTES
    rows = bench.scaled(1000)
    size = rows * LARGE_CELL_BYTES
    data.require_space(bench.folder, 2 * size)
    file = data.write_table(bench.folder / "large.parquet", rows, cell, group_rows=rows)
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
    peak = max(memory.mib.values())
    figure = f"a row group of {size / 1e9:.1f} GB: {peak:.0f} MiB in the largest process"
    bench.verdict(figure, "1536 MiB", peak < 1536)
