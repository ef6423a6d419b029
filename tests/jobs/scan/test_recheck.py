"""Successive runs into one output, on media that changes, stays or can't be reached."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.media import photo, picture, saved
from tests.support.web import Site, serving

SIZE = len(saved(picture(0), "BMP"))


def bitmap(seed):
    """All have the same size."""
    return saved(picture(seed), "BMP")


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(server=Site()) as running:
        yield running


@pytest.fixture
def run(jobs, tmp_path):
    """The input is a Parquet file, which is written again only when its rows change."""
    file = tmp_path / "input.parquet"

    def run_on(cells, kind="image", **settings):
        source = pa.table({"x": [str(c) if isinstance(c, os.PathLike) else c for c in cells]})
        if not file.exists() or pq.read_table(file).to_pylist() != source.to_pylist():
            pq.write_table(source, file)
        return jobs.run(
            str(file),
            prompt="{x}Why?",
            media={"x": kind},
            max_tokens=1,
            output=tmp_path / "out",
            fetch={"allow_private": True, "retries": 0},
            **settings,
        )

    return run_on


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{seed}.bmp" for seed in range(3)]
    for seed, path in enumerate(paths):
        path.write_bytes(bitmap(seed))
    return paths


@pytest.fixture
def urls(site):
    return [site.put(f"{seed}.bmp", bitmap(seed), ETag=f'"{seed}"') for seed in range(3)]


def counts(result):
    """The rows that were answered, reused, failed and unchecked."""
    names = ("answered", "reused", "failed", "unchecked")
    return tuple(result.report[f"rows_{name}"] for name in names)


def replace_keeping_time(file, content):
    status = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_only_what_was_replaced_is_read(run, site, files, urls):
    cells = files[:2] + urls
    first = run(cells)
    idle = run(cells)
    assert (counts(idle), idle.report["media_bytes_read"]) == ((0, 5, 0, 0), 0)
    assert (idle.rows, site.bodies_sent) == (first.rows, 3)

    replace_keeping_time(files[0], bitmap(7))
    site.put("2.bmp", bitmap(8), ETag='"new"')
    changed = run(cells)
    assert (counts(changed), site.bodies_sent) == ((2, 3, 0, 0), 4)
    assert changed.report["media_bytes_read"] == 4 * SIZE  # each to hash it, and to decode it
    assert changed.rows[1:4] == first.rows[1:4]
    assert run(cells).report["media_bytes_read"] == 0


def test_stamps_hold_when_the_rows_move(run, site, files, urls):
    run(files + urls)
    moved = run(urls[::-1] + files[1:])
    assert (counts(moved), moved.report["media_bytes_read"]) == ((0, 5, 0, 0), 0)
    site.fault = 503
    assert counts(run(files + urls)) == (0, 6, 0, 3)


def test_nights_with_the_host_down_keep_their_answers(run, site, urls):
    first = run(urls)
    site.fault = "broken"
    down = run(urls)
    assert (counts(down), down.rows) == ((0, 3, 0, 3), first.rows)

    site.fault = 503
    site.faults = {"/0.bmp": 404, "/1.bmp": 410}
    cells = [*urls, site.put("new", photo(9))]
    still_down = run(cells)
    assert counts(still_down) == (0, 1, 3, 1)
    assert still_down.rows[2] == first.rows[2]
    for row, status in [(0, 404), (1, 410), (3, 503)]:
        assert f"status {status}" in still_down.rows[row]["error"]

    site.fault = None
    site.faults = {}
    back = run(cells)
    assert (counts(back)[2:], back.column("error")) == ((0, 0), [None] * 4)


def test_recheck_all_reads_everything(run, site, files, urls):
    cells = files + urls
    run(cells)
    site.put("0.bmp", bitmap(7), ETag='"0"')
    assert counts(run(cells)) == (0, 6, 0, 0)
    everything = run(cells, recheck="all")
    assert (counts(everything), everything.report["media_bytes_read"]) == ((1, 5, 0, 0), 7 * SIZE)
    site.fault = 503
    assert counts(run(cells, recheck="all")) == (0, 6, 0, 3)


def test_recheck_new_looks_only_at_new_rows(run, site, files, urls):
    cells = files[:2] + urls[:2]
    run(cells)
    files[0].unlink()
    files[1].write_bytes(bitmap(7))
    site.faults = {"/0.bmp": 404}
    site.requests.clear()
    assert counts(run(cells, recheck="new")) == (0, 4, 0, 0)
    assert counts(run([urls[2], *cells], recheck="new")) == (1, 4, 0, 0)
    assert [path for path, *_ in site.requests] == ["/2.bmp"]
    assert counts(run(cells)) == (1, 1, 2, 0)


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_tiff_and_a_list_of_frames_are_not_fetched_again(run, site, urls, kind):
    pages = saved(picture(0), "TIFF", save_all=True, append_images=[picture(1)])
    cells = [site.put("pages.tif", pages, ETag='"a"') if kind == "image" else urls[:2]]
    assert counts(run(cells, kind)) == (1, 0, 0, 0)
    site.bodies_sent = 0
    assert (counts(run(cells, kind)), site.bodies_sent) == ((0, 1, 0, 0), 0)
    site.fault = 503
    assert counts(run(cells, kind)) == (0, 1, 0, 1)
