"""The scan by splits: its hashes, its record, its room, and answers that come while it goes on."""

import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmbatch
from mmbatch.jobs.run import driver
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.feeding.decode_pool import DecodePool
from mmbatch.jobs.run.ingest import Ingestion
from mmbatch.jobs.run.scanning import background, record, sampling, sizes
from mmbatch.jobs.run.scanning.readers import Readers
from mmbatch.jobs.scan.splits import FileSplit, OutOfReach, SplitReader, stamp_of_input
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.spec.job import Job
from tests.support.jobs import read_output
from tests.support.media import photo


@pytest.fixture
def split_rows(monkeypatch):
    def split_rows(count):
        monkeypatch.setattr(sizes, "FIRST_ROWS", count)
        monkeypatch.setattr(sizes, "MOST_ROWS", count)

    return split_rows


def cells(seeds):
    return [{"id": n, "image": photo(seed), "question": "Why?"} for n, seed in enumerate(seeds)]


def written(rows, file, group_rows=4):
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=group_rows)
    return str(file)


def test_repeats_under_a_temperature_are_numbered_alike_in_any_split_or_shard(
    jobs, tmp_path, split_rows
):
    rows = cells([0, 1, 0, 0, 2, 1, 0, 3, 2])
    file = written(rows, tmp_path / "rows.parquet")
    keys = {"temperature": 1.0, "max_tokens": 2}
    whole = jobs.run(rows, **keys)
    assert len(set(whole.column("request_hash"))) == len(rows)
    split_rows(2)
    assert jobs.run(file, **keys).rows == whole.rows
    for shard in ("0/2", "1/2"):
        mmbatch.run(jobs.settings(input=file, output=tmp_path / "shared", shard=shard, **keys))
    assert read_output(tmp_path / "shared") == whole.rows


def test_a_noted_split_is_numbered_anew_when_a_repeat_comes_before_it(jobs, tmp_path, split_rows):
    split_rows(2)
    folder = tmp_path / "in"
    folder.mkdir()
    keys = {"temperature": 1.0, "max_tokens": 2}
    written(cells([0, 1, 0]), folder / "b.parquet")
    jobs.run(str(folder), output=tmp_path / "out", **keys)
    written(cells([0]), folder / "a.parquet")
    again = jobs.run(str(folder), output=tmp_path / "out", **keys)
    assert (again.report["rows_reused"], again.report["rows_answered"]) == (3, 1)
    assert again.rows == jobs.run(str(folder), **keys).rows


def test_only_parquet_files_that_were_replaced_are_read_again(jobs, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    written(cells([0, 1]), folder / "a.parquet")
    file = written(cells([2]), folder / "b.parquet")

    def night():
        report = jobs.run(str(folder), output=tmp_path / "out", max_tokens=1).report
        return report["rows_answered"], report["media_bytes_read"]

    assert night() == (3, 2 * sum(len(photo(seed)) for seed in range(3)))
    assert night() == (0, 0)
    status = os.stat(file)
    written(cells([3]), file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert night() == (1, 2 * len(photo(3)))
    for noted in (tmp_path / "out/_mmbatch").glob("*.scan"):
        noted.write_bytes(noted.read_bytes()[:-30])
    assert night() == (0, sum(len(photo(seed)) for seed in (0, 1, 3)))
    assert night() == (0, 0)


def test_the_record_stays_a_few_files(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "SMALL_FILES", 2)
    folder = tmp_path / "in"
    folder.mkdir()
    for night in range(6):
        written(cells([0]), folder / f"{night}.parquet")
        report = jobs.run(str(folder), output=tmp_path / "out", max_tokens=1).report
        assert night == 0 or report["media_bytes_read"] == len(photo(0))
    assert len(list((tmp_path / "out/_mmbatch").glob("*.scan"))) <= 3


def test_a_confined_link_that_leads_elsewhere_counts_as_changed(jobs, tmp_path):
    link = tmp_path / "link.png"
    rows = [{"image": "link.png", "question": "Why?"}]
    for seed in (0, 1):
        (tmp_path / f"{seed}.png").write_bytes(photo(seed))
        link.unlink(missing_ok=True)
        link.symlink_to(f"{seed}.png")
        keys = {"media_root": tmp_path, "confine_media": True, "max_tokens": 1}
        assert jobs.run(rows, output=tmp_path / "out", **keys).report["rows_answered"] == 1


def test_an_input_larger_than_the_scratch_folder_is_answered_during_its_scan(
    jobs, tmp_path, monkeypatch
):
    rows = cells(range(40))
    scratch_size = sum(len(row["image"]) for row in rows) // 10
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    used = []
    answered = []
    add_split = Ingestion.add_split

    def watched(self, split):
        used.append(sum(file.stat().st_size for file in temporary.glob("mmbatch-spool-*/*/*")))
        answered.append(self.stats.rows_done)
        return add_split(self, split)

    monkeypatch.setattr(Ingestion, "add_split", watched)
    result = jobs.run(rows, scratch_size=scratch_size, max_tokens=1)
    assert 0 < max(used) <= scratch_size
    assert answered[-1] >= 30
    assert not list(temporary.glob("mmbatch-spool-*"))
    assert result.rows == jobs.run(rows, max_tokens=1).rows


def test_a_scan_that_is_far_ahead_waits_for_the_model(jobs, monkeypatch, split_rows):
    split_rows(2)
    monkeypatch.setattr(driver, "HEAD_START_REQUESTS", 1)
    monkeypatch.setattr(background, "FAR_AHEAD_REQUESTS", 4)
    monkeypatch.setattr(background, "PAUSE_TIMES_SCAN", 1e9)
    monkeypatch.setattr(background, "WAIT_SECONDS", 0.001)
    waiting = []
    add_split = Ingestion.add_split

    def watched(self, split):
        waiting.append(self.flow.queues.waiting)
        return add_split(self, split)

    monkeypatch.setattr(Ingestion, "add_split", watched)
    assert jobs.run(cells(range(16)), max_tokens=1).report["rows_answered"] == 16
    assert max(waiting) < 4


def test_a_fault_late_in_the_input_keeps_the_answers_before_it(
    jobs, tmp_path, monkeypatch, split_rows
):
    split_rows(1)
    monkeypatch.setattr(driver, "HEAD_START_REQUESTS", 1)
    rows = cells(range(20))
    add_split = Ingestion.add_split

    def failing(self, split):
        if split.number == 19:
            raise mmbatch.JobError("The input is damaged.")
        return add_split(self, split)

    keys = {"output": tmp_path / "out", "max_tokens": 1, "scratch_size": 4 * len(photo(0))}
    with monkeypatch.context() as patch, pytest.raises(mmbatch.JobError, match="damaged"):
        patch.setattr(Ingestion, "add_split", failing)
        jobs.run(rows, **keys)
    report = jobs.run(rows, **keys).report
    assert report["rows_reused"] >= 10
    assert report["rows_reused"] + report["rows_answered"] == 20


def test_any_rows_of_a_parquet_file_can_be_read_in_any_order(tmp_path):
    path = written([{"n": n} for n in range(3000)], tmp_path / "rows.parquet", group_rows=700)
    (file,) = open_rows(path).files(["n"])
    reader = SplitReader(["n"], kept_bytes=1 << 20)
    chance = random.Random(0)
    for _ in range(50):
        start = chance.randrange(2000)
        split = FileSplit(file, 0, stamp_of_input(file.file), start, 1000)
        offsets = sorted(chance.sample(range(1000), chance.choice([1, 5, 900])))
        found = pa.Table.from_batches(reader.read(split, offsets))["n"].to_pylist()
        assert found == [start + offset for offset in offsets]
    shutil.move(written([{"n": 0}] * 3000, tmp_path / "other.parquet"), path)
    with pytest.raises(OutOfReach, match="changed during the run"):
        reader.read(split)


def test_a_plan_samples_a_huge_input_and_its_new_rows_apart(jobs, tmp_path, monkeypatch):
    folder = tmp_path / "in"
    folder.mkdir()
    for seed in range(3):
        Path(folder, f"{seed}.png").write_bytes(photo(seed))
    old = [{"image": f"{n % 3}.png", "question": "Why?"} for n in range(3000)]
    written(old, folder / "a.parquet", group_rows=1000)
    settings = jobs.settings(input=str(folder), max_tokens=1)
    mmbatch.run(settings)
    new = [{"image": f"{n % 3}.png", "question": f"Why {n % 10}?"} for n in range(1280)]
    written(new, folder / "b.parquet", group_rows=1000)
    exact = plan_job(Job(**settings))
    monkeypatch.setattr(sampling, "HUGE_ROWS", 1000)
    monkeypatch.setattr(sampling, "NEW_ROWS", 200)
    monkeypatch.setattr(sampling, "NOTED_ROWS", 500)
    sampled = plan_job(Job(**settings))
    assert exact["rows_sampled"] is None
    assert sampled["rows_sampled"] < 3000
    for key in ("rows", "rows_reused", "rows_to_answer", "media_unique", "prompt_tokens"):
        assert sampled[key] == pytest.approx(exact[key], rel=0.02), key


@pytest.mark.parametrize(("rows", "grows"), [(1, False), (12, True)])
def test_only_a_scan_with_splits_to_spare_asks_for_workers(
    jobs, monkeypatch, split_rows, rows, grows
):
    split_rows(1)
    grown = []
    scan = Readers.scan
    monkeypatch.setattr(driver, "LONG_SCAN_SECONDS", 0)
    monkeypatch.setattr(Readers, "scan", lambda *given: time.sleep(0.3) or scan(*given))
    monkeypatch.setattr(DecodePool, "grow_for_scan", lambda pool: grown.append(pool))
    jobs.run(cells(range(rows)), max_tokens=1)
    assert bool(grown) == grows
