"""What a change of N, of the settings or of the input does to an output with shards."""

import json
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.output import files
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.folder import DiskOutput, open_output
from mmbatch.jobs.output.names import owner_of
from mmbatch.jobs.spec.shard import WHOLE, Shard
from tests.support.mirror import after_each_change, rows_of
from tests.support.shards import ShardedJob, all_shards, rows_for

ROWS = rows_for(range(20))


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def contents(folder, owner):
    names = OutputFiles(folder, owner).parts()
    return {name: (folder / name).read_bytes() for name in names}


def set_aside(folder):
    return OutputFiles(folder).parts_set_aside()


def test_n_changes_and_no_row_is_ever_there_twice(tmp_path, monkeypatch):
    def look():
        ids = [row["id"] for row in rows_of(tmp_path)]
        assert len(ids) == len(set(ids))

    job = ShardedJob(ROWS)
    assert len(job.run_all(tmp_path, 1)) == len(ROWS)
    for total in (2, 1):
        with after_each_change(monkeypatch, DiskOutput, look):
            assert job.run_all(tmp_path, total) == []
        job.assert_mirrored(tmp_path)
        assert {owner_of(path.name).total for path in tmp_path.glob("part-*")} == {total}
        assert not list(tmp_path.glob("_mmbatch/part-*"))
    assert pq.read_table(tmp_path).num_rows == len(ROWS)


def test_the_table_is_whole_after_each_shard_of_a_new_n(tmp_path):
    job = ShardedJob(ROWS)
    job.run_all(tmp_path, 2)
    for shard in all_shards(3):
        job.run(tmp_path, shard)
        job.assert_mirrored(tmp_path)


def test_a_shard_leaves_its_siblings_files_alone(tmp_path):
    ShardedJob(ROWS).run_all(tmp_path, 2)
    before = contents(tmp_path, Shard(1, 2))
    for job in (ShardedJob(ROWS[5:]), ShardedJob(ROWS, overwrite=True, mark=" new")):
        job.run(tmp_path, Shard(0, 2))
        assert contents(tmp_path, Shard(1, 2)) == before != {}
    job.run(tmp_path, Shard(1, 2))
    job.assert_mirrored(tmp_path)


def test_answers_of_rows_that_left_during_a_change_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BORROWED_BYTES", 0)
    ShardedJob(ROWS).run_all(tmp_path, 2)
    ShardedJob(ROWS[3:9]).run_all(tmp_path, 3)
    job = ShardedJob(ROWS)
    assert job.run_all(tmp_path, 3) == []
    job.assert_mirrored(tmp_path)


def test_changes_of_n_leave_only_the_answers_that_the_table_lacks(tmp_path):
    ShardedJob(ROWS).run_all(tmp_path, 2)
    for night, total in enumerate([3, 2, 3], 1):
        assert ShardedJob(ROWS[night:]).run_all(tmp_path, total) == []
        (former,) = filter(OutputFiles(tmp_path, Shard(0, total)).is_former, set_aside(tmp_path))
        responses = pq.read_table(tmp_path / former)["response"].to_pylist()
        assert sorted(responses) == [row["prompt"] for row in ROWS[:night]]


def test_failed_rows_are_tried_again_under_a_new_n(tmp_path):
    ShardedJob(ROWS, failing={"p1", "p4"}).run_all(tmp_path, 2)
    job = ShardedJob(ROWS)
    assert job.run_all(tmp_path, 3) == ["p1", "p4"]
    job.assert_mirrored(tmp_path)


def test_shards_without_rows_pile_up_no_parts(tmp_path):
    job = ShardedJob(ROWS[:1])
    for _ in range(2):
        job.run_all(tmp_path, 3)
        job.assert_mirrored(tmp_path)
        assert len(list(tmp_path.glob("part-*"))) == 3


@pytest.mark.parametrize("borrowed_bytes", [0, files.BORROWED_BYTES])
@pytest.mark.parametrize("shard", [Shard(1, 2), Shard(1, 3), WHOLE])
def test_other_settings_than_a_finished_shard_s(tmp_path, monkeypatch, shard, borrowed_bytes):
    monkeypatch.setattr(files, "BORROWED_BYTES", borrowed_bytes)
    ShardedJob(ROWS).run(tmp_path, Shard(0, 2))
    with pytest.raises(JobError, match="system: was '', is now 'other'"):
        ShardedJob(ROWS, system="other").run(tmp_path, shard)


def test_a_shard_reads_only_a_little_of_its_siblings(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BORROWED_BYTES", 2 * files.LEAST_FILE_BYTES)
    ShardedJob(ROWS).run_all(tmp_path, 5)
    assert 2 <= len(OutputFiles(tmp_path, Shard(0, 5)).borrowed_parts()) <= 3


@pytest.mark.parametrize("total", [2, 3])
def test_overwriting_never_mixes_settings(tmp_path, total):
    ShardedJob(ROWS, system="old").run_all(tmp_path, 2)
    with closing(open_output(tmp_path, Shard(1, 2))) as folder:
        folder.write_report(json.dumps({"finished": True}))
    job = ShardedJob(ROWS, system="new", overwrite=True)
    for shard in all_shards(total):
        job.run(tmp_path, shard)
        assert {row["response"][:3] for row in rows_of(tmp_path)} == {"new"}
    job.assert_mirrored(tmp_path)
    assert OutputFiles(tmp_path).shard_reports(total) == {}


def test_an_overwriting_shard_whose_rows_all_fail_shows_them_once_the_old_ones_are_gone(tmp_path):
    ShardedJob(ROWS, system="old").run_all(tmp_path, 2)
    failing = {
        f"p{row['id']}" for row in pq.read_table(list(tmp_path.glob("*.1-of-2.*"))).to_pylist()
    }
    job = ShardedJob(ROWS, system="new", overwrite=True, failing=failing)
    job.run_all(tmp_path, 2)
    job.assert_mirrored(tmp_path)


def test_an_empty_input_empties_the_table_under_a_new_n(tmp_path):
    ShardedJob(ROWS).run_all(tmp_path, 2)
    ShardedJob([]).run_all(tmp_path, 3)
    assert rows_of(tmp_path) == []
    assert ShardedJob(ROWS).run_all(tmp_path, 1) == []
    ShardedJob([], overwrite=True).run_all(tmp_path, 2)
    assert rows_of(tmp_path) == []
