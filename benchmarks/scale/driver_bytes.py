"""Media bytes through the driver, where the workers can reach the files.

The driver also moves modules, hashes and answers. So the same rows run twice, with photos and with
thumbnails, and the difference is the media.
"""

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note, require_answers
from benchmarks.scale.gauges import Traffic
from benchmarks.scale.processes import Host

ROWS = 20_000
NOISE = 0.001  # of the media's size: heartbeats and commits differ from run to run


def driver_bytes(bench: Bench) -> None:
    rows = bench.scaled(ROWS)
    media = rows * data.PHOTO_BYTES
    with Host(bench.folder) as host:
        scheduler = host.start_cluster()
        # The first run also compiles the modules, and hashes the model.
        one_row = data.in_parquet(bench.folder, 1, data.thumbnail)
        host.run(one_row, bench.new_output(), scheduler=scheduler).finish()
        for form, write in data.FORMS.items():
            moved = {}
            for picture in (data.thumbnail, data.photo):
                traffic = traffic_of_run(bench, host, scheduler, write, rows, picture)
                moved[picture] = traffic.file_bytes + traffic.socket_bytes
                note(
                    f"{picture.__name__}s {form}: {traffic.file_bytes / 1e6:,.1f} MB in files, "
                    f"{traffic.socket_bytes / 1e6:,.1f} MB in sockets"
                    + (", and it maps the input" if traffic.mapped else "")
                )
            extra = moved[data.photo] - moved[data.thumbnail]
            bench.verdict(
                f"media through the driver, {form}: {extra / 1e6:,.1f} MB of {media / 1e6:,.0f} MB",
                f"none, to within {NOISE:.1%}",
                extra <= NOISE * media and not traffic.mapped,
            )


def traffic_of_run(
    bench: Bench, host: Host, scheduler: str, write: data.Writer, rows: int, picture: data.Picture
) -> Traffic:
    file = write(bench.folder, rows, picture)
    output = bench.new_output()
    run = host.run(file, output, scheduler=scheduler)
    traffic = Traffic(run, [bench.folder / picture.__name__])  # all its files' names start so
    run.finish(traffic.sample)
    require_answers(output, rows, picture)
    return traffic
