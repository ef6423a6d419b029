"""Outputs and stores that earlier releases wrote still open whole."""

import gzip
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import mmbatch
from mmbatch.jobs.report.page import write_page
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.pipeline import keys
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.store.store import Store
from tests.support.jobs import read_output


@pytest.fixture(
    params=sorted((Path(__file__).parent / "fixtures").glob("format-*")), ids=lambda p: p.name
)
def old(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "old")
    (folder / "store").mkdir()
    (folder / "store" / "data.mdb").write_bytes(
        gzip.decompress((folder / "data.mdb.gz").read_bytes())
    )
    return folder


def test_every_answer_is_reused(old):
    before = read_output(old / "output")
    report = mmbatch.run(old / "job.yaml")
    assert (report["rows"], report["rows_reused"], report["rows_failed"]) == (5, 4, 1)
    assert read_output(old / "output")[: len(before)] == before


def test_every_stored_entry_is_whole_and_none_is_served(old, monkeypatch):
    with closing(Store(old / "store", 10**9)) as store:
        assert (store.drop_damaged(), store.usage()[0]) == (0, 2)
    # Other library versions rightly give other keys.
    versions = json.loads((old / "output" / "_mmbatch" / "report.json").read_text())["versions"]
    monkeypatch.setattr(keys, "version", versions.get)
    before = read_output(old / "output")
    report = mmbatch.run(old / "job.yaml", overwrite=True)
    # That release read some files to other pixels, and its keys don't say which.
    assert (report["store_hits"], report["media_encoded"]) == (0, 2)
    with closing(Store(old / "store", 10**9)) as store:
        assert (store.drop_damaged(), store.usage()[0]) == (0, 4)
    assert read_output(old / "output")[: len(before)] == before


def test_a_page_can_be_made_of_it(old):
    page = write_page(old / "output", None, str(old / "input.parquet")).read_text()
    assert "data:image/jpeg" in page


def test_answers_with_reasoning_are_reused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "all") / "output-3"
    before = read_output(folder / "output")
    assert "response_reasoning" in before[0]
    report = mmbatch.run(folder / "job.yaml")
    assert (report["rows"], report["rows_reused"], report["prompt_tokens"]) == (5, 4, 0)
    assert read_output(folder / "output")[: len(before)] == before


def test_answers_in_the_released_int8_are_reused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "all") / "output-int8"
    before = read_output(folder / "output")
    with pytest.raises(mmbatch.JobError, match="was 'int8', is now 'int8-full'"):
        mmbatch.run(folder / "job.yaml", precision="int8-full")
    report = mmbatch.run(folder / "job.yaml")
    assert (report["rows"], report["rows_reused"], report["prompt_tokens"]) == (5, 4, 0)
    assert read_output(folder / "output")[: len(before)] == before


def test_typed_answers_and_tasks_are_reused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "all") / "output-2"
    before = read_output(folder / "output")
    report = mmbatch.run(folder / "job.yaml")
    assert (report["rows"], report["rows_reused"], report["prompt_tokens"]) == (5, 4, 0)
    assert read_output(folder / "output")[: len(before)] == before
    pooled = load_job(folder / "job.yaml", {"output": folder / "embeddings"})
    assert run_job(pooled, Mode.EMBED)["rows_reused"] == 4


@pytest.mark.parametrize("name", ["output-2", "output-4"])
def test_answers_from_a_lower_max_tokens_are_reused(tmp_path, name):
    fixtures = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "all")
    before = [row["typed"] for row in read_output(fixtures / "output-2" / "output")]
    report = mmbatch.run(fixtures / name / "job.yaml", max_tokens=40)
    assert (report["rows"], report["rows_reused"], report["prompt_tokens"]) == (5, 4, 0)
    after = [row["typed"] for row in read_output(fixtures / name / "output")]
    assert after[: len(before)] == before


def test_answers_to_pages_are_reused(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "all") / "output-5"
    before = read_output(folder / "output")
    assert (before[0]["part_index"], before[0]["page"]) == (0, 1)
    report = mmbatch.run(folder / "job.yaml")
    assert (report["rows"], report["rows_reused"], report["prompt_tokens"]) == (5, 4, 0)
    assert read_output(folder / "output") == before
