"""An input ten times `scratch_size`, in each form whose media has no file of its own."""

from pathlib import Path

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, require_answers
from benchmarks.scale.gauges import TemporaryDisk
from benchmarks.scale.processes import Host
from benchmarks.scale.web import FETCH, serving_photos

ROWS = 20_000
ROW_SECONDS = 0.002  # the model must be slower than the scan, or nothing would pile up


def scratch(bench: Bench) -> None:
    rows = bench.scaled(ROWS)
    _run_within(bench, "Parquet cells", data.in_parquet(bench.folder, rows, data.photo), rows)
    _run_within(bench, "JSON Lines", data.in_json_lines(bench.folder, rows, data.photo), rows)
    with serving_photos() as server:
        _run_within(bench, "URLs", data.by_url(bench.folder, rows, server.url), rows)


def _run_within(bench: Bench, form: str, file: Path, rows: int) -> None:
    allowed = rows * data.PHOTO_BYTES // 10
    data.require_space(bench.folder, 10 * allowed)
    output = bench.new_output()
    with Host(bench.folder) as host:
        host.variables["INSTANT_ROW_SECONDS"] = str(ROW_SECONDS)
        disk = TemporaryDisk(host)
        run = host.run(file, output, scratch_size=allowed, decode_workers=2, fetch=FETCH)
        run.finish(disk.sample)
    require_answers(output, rows, data.photo)
    file.unlink()
    bench.verdict(
        f"temporary disk, {10 * allowed / 1e6:,.0f} MB of photos as {form}: "
        f"{disk.peak / 1e6:.1f} MB, of which {disk.deleted_at_peak / 1e6:.1f} MB in deleted files",
        f"{allowed / 1e6:.1f} MB",
        disk.peak <= allowed,
    )
