import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmbatch
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.report.page import write_page
from tests.support.jobs import questions
from tests.support.media import melody, movie, photo, wav
from tests.support.processes import report_of, write_job

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.pictures = [attributes["src"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def page_of(jobs, rows, **settings):
    mmbatch.run(write_job(jobs, rows, progress=False, **settings))
    return write_page(jobs.folder / "out")


@pytest.fixture
def hostile(jobs):
    (jobs.folder / "a.png").write_bytes(photo(0))
    rows = [
        {
            "image": name,
            "question": f"{SCRIPT} https://me:SECRET@host.test/?key=SECRET",
            "a": SCRIPT,
        }
        for name in ("a.png", "<script>1.png", "<script>2.png")
    ]
    return page_of(jobs, rows, choices=[f"{SCRIPT}1", f"{SCRIPT}2"], label="a")


def assert_only_text(page):
    assert page.text.count(SCRIPT) >= 4
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(picture.startswith("data:image/jpeg") for picture in page.pictures)


def test_the_page_has_every_section_and_only_text(hostile):
    page = Page(hostile.read_text())
    assert_only_text(page)
    for heading in ("Work saved", "Time by stage", "Accuracy: 0.0%", "Mistakes", "Gallery"):
        assert heading in page.text
    assert re.search(r"2scan, column 'image': can't read .*<script>1.png.*1, 2", page.text)
    assert (len(page.pictures), "SECRET" in page.text) == (2, False)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_chromium_shows_a_script_as_text(hostile, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}"]
    command = [BROWSER, *flags, "--dump-dom", hostile.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>mmbatch report</title>" in dom
    assert_only_text(Page(dom))


def test_clips_recordings_and_tasks(jobs, checkpoint):
    tasks = {"a": "{m}Why?", "b": {"prompt": "{m}", "schema": {"properties": {"n": {"const": 1}}}}}
    for item, settings in [
        (movie(0), {"prompt": None, "tasks": tasks, "max_tokens": 12}),
        (wav(melody(0)), {"prompt": "{m}", "model": checkpoint("whisper")}),
    ]:
        page = Page(page_of(jobs, [{"m": item}], overwrite=True, **settings).read_text())
        assert len(page.pictures) == 1
        assert ("b.n" in page.text) == ("tasks" in settings)


def test_no_answer_is_shown_beside_another_row_s_photo(jobs):
    rows = questions(2, 1)
    page_of(jobs, rows)
    (jobs.folder / "in.parquet").rename(jobs.folder / "moved.parquet")
    pq.write_table(pa.Table.from_pylist([rows[0], rows[0]]), jobs.folder / "changed.parquet")
    for source, pictures in [(None, 0), ("changed.parquet", 1), ("moved.parquet", 2)]:
        file = write_page(jobs.folder / "out", None, source and str(jobs.folder / source))
        page = Page(file.read_text())
        assert (len(page.pictures), "are missing" in page.text) == (pictures, pictures < 2)


def test_the_page_does_not_grow_with_the_rows(jobs):
    rows = [*questions(30, 1), {"image": b"\x89PNG", "question": "a"}]
    small, large = (page_of(jobs, rows * n, allow_failed=1).stat().st_size for n in (1, 1000))
    assert large < small + 1000 < 200_000


def test_the_footer_names_the_kernels_if_the_report_has_any(jobs):
    page_of(jobs, questions(1, 1))
    older = report_of(jobs)
    older.pop("kernels", None)

    def footer_of(report):
        (jobs.folder / "out" / "_mmbatch" / "report.json").write_text(json.dumps(report))
        html = write_page(jobs.folder / "out").read_text()
        return Page(html[html.index("<footer") :]).text

    kernels = {"paged attention": ["compiled"], "linear": ["packed", "plain"]}
    expected = "Kernels: paged attention (compiled) · linear (packed, plain)"
    assert expected in footer_of(older | {"kernels": kernels})
    for report in (older, older | {"kernels": {}}):
        footer = footer_of(report)
        assert f"torch {older['versions']['torch']}" in footer
        assert "Kernels" not in footer


def test_a_folder_without_a_report_is_refused(tmp_path):
    with pytest.raises(mmbatch.JobError, match=r"has no _mmbatch/report\.json"):
        write_page(tmp_path)


def test_a_page_while_shards_differ_in_their_tasks_and_a_part_goes(jobs, monkeypatch):
    rows = questions(6, 1)
    for shard, tasks in {"0/2": {"a": "{image}A"}, "1/2": {"b": "{image}B"}}.items():
        job = write_job(jobs, rows, prompt=None, tasks=tasks, max_tokens=1, progress=False)
        assert mmbatch.run(job, shard=shard)["rows_answered"]
    parts = OutputFiles(jobs.folder / "out").parts()
    monkeypatch.setattr(OutputFiles, "parts", lambda self: [f"part-{'0' * 32}.parquet", *parts])
    text = Page(write_page(jobs.folder / "out").read_text()).text
    assert ("6rows" in text, "Not finished: 0." in text, "outdated" in text) == (True, True, True)
