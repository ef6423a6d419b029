"""Killed at any moment, the same command finishes the job: no row lost, none doubled."""

import asyncio
import json
import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from distributed.client import AllExit

from benchmarks.scale.bench import Bench
from benchmarks.scale.data import committed_rows
from benchmarks.scale.kills import KilledJob
from benchmarks.scale.processes import Host
from mmbatch.jobs.cluster.client import hide_closed_connections
from tests.support.jobs import questions, read_output
from tests.support.processes import COMMAND, report_of, wait_until, write_job

SLOW_START = "loading the model|Waiting for a Dask worker"
ROWS = [{"id": index, **row} for index, row in enumerate(questions(6, 3))]
MANY_PARTS = {"commit_seconds": 0, "engine": {"max_sequences": 6}}
EDITED = [*ROWS[:6], *ROWS[:10:-1], {**ROWS[6], "question": "New?"}, {**ROWS[7], "id": 70}]


def assert_valid(output):
    """What a reader would see right after the kill."""
    parts = [pq.read_table(part) for part in output.glob("*.parquet")]
    ids = [one for part in parts for one in part["id"].to_pylist()]
    assert len(ids) == len(set(ids))
    assert len({part.schema.remove_metadata() for part in parts}) <= 1
    return set(ids)


def test_the_driver_killed_at_many_points(jobs, tmp_path, background):
    driver = background.start(
        sys.executable, "-m", "tests.support.dying_driver",
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[3],
    )  # fmt: skip
    expected = {"first": jobs.run(ROWS).rows, "edited": jobs.run(EDITED).rows}
    for name, rows in {"first": ROWS, "edited": EDITED}.items():
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    jobs.run(tmp_path / "first.parquet", output=tmp_path / "finished", **MANY_PARTS)
    rng, moments = random.Random(0), []
    cases = [
        ("first", kind, point)
        for kind in ("rename", "store", "generate")
        for point in rng.sample(range(6), 4)
    ]
    cases += [("edited", "rename", point) for point in range(10)]
    cases += [("edited", "remove", point) for point in range(2)]
    for number, (name, kind, point) in enumerate(cases):
        output = tmp_path / f"killed-{number}"
        if name == "edited":
            shutil.copytree(tmp_path / "finished", output)
        job = {"output": output, "store": tmp_path / f"store-{number}", **MANY_PARTS}
        request = {
            "job": jobs.settings(input=tmp_path / f"{name}.parquet", **job),
            "kind": kind,
            "point": point,
        }
        print(json.dumps(request, default=str), file=driver.stdin, flush=True)
        moments.append(driver.stdout.readline().strip())
        committed = assert_valid(output)
        resumed = jobs.run(tmp_path / f"{name}.parquet", **job)
        assert resumed.rows == expected[name], moments[-1]
        assert len(assert_valid(output)) == len(expected[name])
        assert resumed.report["rows_reused"] >= (
            len(committed) if name == "first" else len(EDITED) - 1
        )
        if name == "edited":
            assert committed >= {row["id"] for row in EDITED[:-2]}
            assert jobs.run(tmp_path / "first.parquet", **job).report["rows_reused"] == len(ROWS)
    assert all(moment.startswith(("before", "after", "finished")) for moment in moments), moments
    assert len(moments) - moments.count("finished") >= 20, moments
    assert {"before rename.parquet", "after rename.aside", "before remove"} <= set(moments), moments


def test_shards_killed_while_the_others_run(tmp_path):
    with Host(tmp_path) as host:  # with stages that answer at once, so no shard imports torch
        host.variables["INSTANT_ROW_SECONDS"] = "0.002"
        job = KilledJob(Bench(tmp_path), host, rows=1800, scheduler="inline")
        assert job.kill("shard", wanted=2, seed=0) == (2, [])


def test_a_fetch_that_dask_abandons_prints_no_traceback(caplog):
    hide_closed_connections()
    with closing(asyncio.new_event_loop()) as loop:
        for error in (AllExit(), ValueError("real")):
            loop.create_future().set_exception(error)
    assert [record.exc_info[0] for record in caplog.records] == [ValueError]


def test_workers_that_die_are_replaced(jobs, background):
    rows = questions(150, 2)
    job = write_job(jobs, rows, scheduler=None, max_tokens=8, **MANY_PARTS)
    driver = background.start(*COMMAND, "run", job, stderr=subprocess.PIPE, text=True)
    for role in ("model", "decode", "model"):
        for _ in range(2):
            done = committed_rows(jobs.folder / "out")
            wait_until(lambda done=done: committed_rows(jobs.folder / "out") > done)
        (worker,) = [
            one
            for one in psutil.Process(driver.pid).children(recursive=True)
            if one.name() == f"mmbatch-{role}"
        ]
        worker.send_signal(signal.SIGKILL)
        lines = (line for line in driver.stderr if not re.search(SLOW_START, line))
        assert "is gone" in next(line for line in lines if "rows" not in line or "gone" in line)
    errors = driver.communicate(timeout=240)[1]
    assert (driver.returncode, "Traceback" in errors) == (0, False), errors
    assert report_of(jobs)["worker_losses"] >= 2
    assert read_output(jobs.folder / "out") == jobs.run(rows, max_tokens=8).rows
