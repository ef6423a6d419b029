"""`--scheduler`, with workers on hosts of their own."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.scale import data, hosts
from benchmarks.scale.processes import TINY_MODEL
from mmbatch import JobError, RunError
from tests.support.jobs import questions, read_output
from tests.support.processes import wait_until

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Host:
    def __init__(self, background):
        self.start = background.start

    def scheduler(self, folder):
        file = folder / "scheduler.json"
        self.start(*DASK, "scheduler", "--port", 0, "--scheduler-file", file, *LOOPBACK, **QUIET)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        return json.loads(file.read_text())["address"]

    def worker(self, scheduler, name, resources, **environment):
        flags = [
            "--name",
            name,
            "--resources",
            resources,
            "--nthreads",
            1,
            "--memory-limit",
            0,
            "--no-nanny",
        ]
        variables = {**os.environ, **{key: str(value) for key, value in environment.items()}}
        return self.start(*DASK, "worker", scheduler, *flags, *LOOPBACK, env=variables, **QUIET)


def paths_and_cells(folder, pictures):
    """Every other picture is a file, and the rest lie in the table."""
    rows = []
    for number, picture in enumerate(pictures):
        image = {"bytes": picture, "path": None}
        if number % 2:
            (folder / f"{number}.ppm").write_bytes(picture)
            image = {"bytes": None, "path": f"{number}.ppm"}
        rows.append({"id": number, "image": image, "question": data.question(number)})
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=50)
    return folder / "rows.parquet"


def test_four_hosts_and_one_is_cut_off(jobs, tmp_path, monkeypatch):
    """Of the other two, one sees none of the driver's files, and one sees others in their place."""
    if not hosts.has_namespaces():
        pytest.skip("namespaces need root, util-linux and iproute2")
    rows = 400
    files, other_files = tmp_path / "files", tmp_path / "other-files"
    for folder, first in ((other_files, rows), (files, 0)):
        folder.mkdir()
        file = paths_and_cells(folder, map(data.thumbnail, range(first, first + rows)))
    keys = {"model": TINY_MODEL, "keep": ["id"], "max_tokens": 4}
    alone = jobs.run(file, **keys)
    assert alone.column("error") == [None] * rows
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "11s")  # the least that it takes
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "10s")
    output = tmp_path / "out"
    with hosts.network(tmp_path, files, other_files) as four:
        scheduler = hosts.start_workers(four)
        early = rows // 10  # later, all that is left may be in the other hosts' hands
        keys["engine"] = {"max_sequences": 8}
        report = hosts.run_with_cut(four, scheduler, file, output, cut_after=early, **keys)
    assert report["worker_losses"] >= 1
    assert read_output(output) == alone.rows


def test_waiting_joining_and_other_versions(jobs, background, tmp_path):
    host, rows = Host(background), questions()
    scheduler = host.scheduler(tmp_path)
    with pytest.raises(RunError, match='worker with --resources "model=1"'):
        jobs.run(rows, scheduler=scheduler, timeout_seconds=1)
    host.worker(scheduler, "model", "model=1")
    host.worker(scheduler, "decoder", "decode=1")
    expected = jobs.run(rows, store=tmp_path / "other").rows
    for hits in (0, 3):  # the workers outlive a job, and serve the next
        result = jobs.run(rows, scheduler=scheduler)
        assert (result.rows, result.report["store_hits"], result.traces) == (expected, hits, {})

    outdated = tmp_path / "site" / "transformers-4.0.0.dist-info"
    outdated.mkdir(parents=True)
    (outdated / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: transformers\nVersion: 4.0.0\n"
    )
    host.worker(scheduler, "old", "decode=1", PYTHONPATH=outdated.parent)

    def refusal():
        try:
            jobs.run(rows, scheduler=scheduler)
        except JobError as error:
            return str(error)

    assert (
        wait_until(refusal)
        == f"The worker old has transformers 4.0.0, and the driver has {version('transformers')}."
    )
