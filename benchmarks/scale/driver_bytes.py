"""Media bytes through the driver, where the workers can reach the files.

The driver also moves hashes and answers. So the same rows run twice, with photos and with
thumbnails, and the difference is the media.
"""

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note, require_answers
from benchmarks.scale.processes import Host
from benchmarks.scale.traffic import traced_bytes, tracing

ROWS = 10_000
NOISE = 0.001  # of the media's size: heartbeats and commits differ from run to run
CASES = {
    "by path": (data.by_path, {}),
    "in Parquet": (data.in_parquet, {}),
    "in Parquet, with the column named in `media`": (data.in_parquet, {"image": "image"}),
}


def driver_bytes(bench: Bench) -> None:
    rows = bench.scaled(ROWS)
    media = rows * data.PHOTO_BYTES
    with Host(bench.folder) as host:
        scheduler = host.start_cluster()
        # The first run also hashes the model.
        one_row = data.in_parquet(bench.folder, 1, data.thumbnail)
        host.run(one_row, bench.new_output(), scheduler=scheduler).finish()
        for case, (write, kinds) in CASES.items():
            totals = {}
            for picture in (data.thumbnail, data.photo):
                file = write(bench.folder, rows, picture)
                output, calls = bench.new_output(), bench.new_folder()
                host.prefix = tracing(calls)
                host.run(file, output, scheduler=scheduler, media=kinds).finish()
                require_answers(output, rows, picture)
                moved = traced_bytes(calls)
                totals[picture] = moved.total()
                sockets = sum(size for name, size in moved.items() if name.startswith("socket:"))
                note(
                    f"{picture.__name__}s: {moved.total() / 1e6:,.1f} MB in all, "
                    f"{moved[str(file)] / 1e6:,.1f} MB of the table, "
                    f"{sockets / 1e6:,.1f} MB in sockets"
                )
            extra = totals[data.photo] - totals[data.thumbnail]
            bench.verdict(
                f"media through the driver, {case}: {extra / 1e6:,.1f} MB of {media / 1e6:,.0f} MB",
                f"none, to within {NOISE:.1%}",
                extra <= NOISE * media,
            )
