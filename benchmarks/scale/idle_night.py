"""A night with nothing new."""

from collections import Counter
from pathlib import Path

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, require_answers
from benchmarks.scale.processes import RELEASE, ROOT, Host, report_of
from benchmarks.scale.traffic import traced_bytes, tracing
from benchmarks.scale.web import FETCH, PhotoServer, serving_photos

PHOTOS = 50_000
TABLE_SHARE = 0.001  # for its footer and its other columns
BANDWIDTHS = {"at 1 Gbit/s": 1e9, "at loopback's speed": None}


class _Nights:
    """One tree's runs on one output. Only the first has the instant back end.

    The others are the whole command on the local cluster, with the input in the page cache.
    """

    def __init__(self, bench: Bench, tree: Path, file: Path, rows: int) -> None:
        self._file = file
        self._rows = rows
        self.output = bench.new_output()
        data.require_space(bench.folder, rows * data.PHOTO_BYTES)  # ea2282d copies every photo
        with Host(bench.folder, tree) as host:
            host.run(file, self.output, fetch=FETCH).finish()
        self._host = Host(bench.folder, tree, instant=False)
        with self._host:  # to leave in its cache what a real first night does
            one_row = data.in_parquet(bench.folder, 1, data.thumbnail)
            self._host.run(one_row, bench.new_output()).finish()

    def idle_seconds(self) -> float:
        with self._host:
            seconds = self._host.run(self._file, self.output, fetch=FETCH).finish().seconds
        require_answers(self.output, self._rows, data.photo)
        return seconds

    def idle_reads(self, calls: Path) -> Counter[str]:
        """Of all its processes, in a run of its own under strace."""
        with self._host:
            self._host.prefix = tracing(calls)
            self._host.run(self._file, self.output, fetch=FETCH).finish()
        return traced_bytes(calls)


def idle_night(bench: Bench) -> None:
    rows = bench.scaled(PHOTOS)
    for form, write in data.FORMS.items():
        file = write(bench.folder, rows, data.photo)
        before, today = (_Nights(bench, tree, file, rows) for tree in (bench.release, ROOT))
        _compare(bench, f"{rows:,} photos {form}", before, today)
        reads = today.idle_reads(bench.new_folder())
        of_photos = sum(size for name, size in reads.items() if name.endswith(".jpg"))
        bench.verdict(
            f"idle night, {rows:,} photos {form}, by strace: {of_photos:,} bytes of photo files, "
            f"{reads[str(file)] / 1e6:,.1f} MB of the table",
            f"none, and at most {TABLE_SHARE:.1%} of the photos' size",
            not of_photos and reads[str(file)] <= TABLE_SHARE * rows * data.PHOTO_BYTES,
        )
        file.unlink()
    with serving_photos() as server:
        file = data.by_url(bench.folder, rows, server.url)
        before, today = (_Nights(bench, tree, file, rows) for tree in (bench.release, ROOT))
        for speed, bandwidth in BANDWIDTHS.items():
            server.bits_per_second = bandwidth
            _compare(bench, f"{rows:,} URLs {speed}", before, today, server)


def _compare(
    bench: Bench, name: str, before: _Nights, today: _Nights, server: PhotoServer | None = None
) -> None:
    seconds_before = before.idle_seconds()
    sent_before = server.body_bytes if server else 0
    seconds = today.idle_seconds()
    sent = server.body_bytes - sent_before if server else 0
    read = report_of(today.output)["media_bytes_read"]
    figure = f"idle night, {name}: {read:,} bytes of media read, by its report"
    if server:
        figure += f", {sent:,} sent by the server"
    bench.verdict(figure, "none", read == sent == 0)
    bench.verdict(
        f"idle night, {name}: {seconds:.1f} s, "
        f"{seconds / seconds_before:.2f} of {RELEASE}'s {seconds_before:.1f} s",
        "0.33",
        seconds <= seconds_before / 3,
    )
