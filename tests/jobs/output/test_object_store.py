"""Input and output on S3, against moto's server on loopback."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from moto.server import ThreadedMotoServer

import mmbatch
from mmbatch.jobs.output import object_lock, writer
from mmbatch.jobs.output.folder import ObjectStoreOutput, open_output
from mmbatch.jobs.spec.locations import without_secrets
from tests.support.jobs import questions
from tests.support.mirror import Mirror, Reader, after_each_change
from tests.support.shards import ShardedJob, all_shards, rows_for

ROWS = [{"id": index, **row} for index, row in enumerate(questions(4, 3))]


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch):
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 0.2)
    return s3fs.S3FileSystem(
        endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True
    )


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    for day, rows in {1: ROWS[:5], 2: ROWS[5:]}.items():
        with s3.open(f"{name}/in/{day}.parquet", "wb") as stream:
            pq.write_table(pa.Table.from_pylist(rows), stream)
    return name


def test_round_trip_with_resume(jobs, s3, bucket, monkeypatch):
    job = jobs.settings(input=f"s3://{bucket}/in", output=f"s3://{bucket}/in/out", commit_seconds=0)
    job["engine"] = {"max_sequences": 2}  # so that parts are written before the input ends

    def stored():
        return pq.read_table(f"{bucket}/in/out", filesystem=s3).sort_by("row_index").to_pylist()

    def break_off(self, name, write):
        if self.parts():
            raise ConnectionResetError
        commit(self, name, write)

    commit = ObjectStoreOutput._commit
    with monkeypatch.context() as patch:
        patch.setattr(ObjectStoreOutput, "_commit", break_off)
        with pytest.raises(mmbatch.RunError, match="Can't write to s3://"):
            mmbatch.run(job)
    s3.pipe_file(f"{bucket}/in/out/_mmbatch/lease", b"as a killed run leaves it")
    assert 0 < len(stored()) == mmbatch.run(job)["rows_reused"] < len(ROWS)
    assert stored() == jobs.run(ROWS).rows
    assert mmbatch.run(job, input=f"s3://{bucket}/in/2.*")["rows_reused"] == 7
    assert stored() == jobs.run(ROWS[5:]).rows
    report = mmbatch.run(job)
    assert (report["rows_reused"], stored()) == (len(ROWS), jobs.run(ROWS).rows)
    assert json.loads(s3.cat_file(f"{bucket}/in/out/_mmbatch/report.json")) == report


def test_a_live_lock_refuses_and_a_lost_one_stops_writes(s3, bucket):
    with closing(open_output(f"s3://{bucket}/out")) as first:
        with pytest.raises(mmbatch.JobError, match="Another run"):
            open_output(f"s3://{bucket}/out")
        first._lock._released.set()
        with (
            closing(open_output(f"s3://{bucket}/out")),
            pytest.raises(mmbatch.RunError, match="taken over"),
        ):
            first.write_report("{}")


@pytest.mark.parametrize("deleted", ["out", "out/_mmbatch/lease", "out, as a beat is written"])
def test_a_run_stops_when_its_lease_is_deleted(s3, bucket, monkeypatch, deleted):
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 60)
    with closing(open_output(f"s3://{bucket}/out")) as first:
        s3.rm(f"{bucket}/{deleted.split(',')[0]}", recursive=True)
        if "beat" in deleted:
            first._lock._write(first._lock._lease, beats=1)
        before = s3.find(f"{bucket}/out")
        with pytest.raises(mmbatch.RunError, match="lost its lock"):
            first.add_part(lambda stream: None)
    assert s3.find(f"{bucket}/out") == before


def test_rewrites_are_whole_and_old_answers_are_overwritten(s3, bucket, monkeypatch):
    monkeypatch.setattr(writer, "PART_ROWS", 3)
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 60)
    out = f"s3://{bucket}/out"
    rows = [{"id": n, "prompt": f"p{n % 2}"} for n in range(4)]
    Mirror(rows[1:], failing={"p1"}).run(out)
    reader = Reader(out)
    reader.look()
    for mirror in (Mirror(rows), Mirror([row | {"more": 1} for row in rows[::-1]])):
        with after_each_change(monkeypatch, ObjectStoreOutput, reader.look):
            mirror.run(out)
        mirror.assert_mirrored(out)
    reader.assert_whole(range(1, 4))
    anew = Mirror(rows, overwrite=True, mark="new")
    anew.run(out)
    anew.assert_mirrored(out)
    assert s3.find(f"{bucket}/out/_mmbatch") == []


def test_shards_side_by_side_take_over_from_another_n(s3, bucket, monkeypatch):
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 60)
    out = f"s3://{bucket}/out"
    ShardedJob(rows_for(range(5))).run_all(out, 1)
    job = ShardedJob(rows_for(range(6)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(job.run, out), all_shards(2)))
    job.assert_mirrored(out)
    assert job.computed == ["p5"]
    with closing(open_output(out, all_shards(2)[1])) as folder:
        folder.write_report("{}")
        assert (folder.shard_reports(2), folder.total_report()) == ({1: b"{}"}, b"")
        assert folder.former_parts() + folder.hidden_files(".copy") == []


@pytest.mark.parametrize("key", ["input", "output"])
def test_a_missing_bucket_is_refused(jobs, bucket, key):
    places = {"input": f"s3://{bucket}/in", key: "s3://no-such-bucket/place"}
    with pytest.raises(mmbatch.JobError, match="no-such-bucket"):
        mmbatch.run(jobs.settings(**places))


def test_secrets_are_not_shown():
    assert (
        without_secrets("at https://me:pw@host/a.parquet?sig=x now")
        == "at https://host/a.parquet now"
    )
