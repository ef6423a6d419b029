"""Jobs and clusters in processes of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

COMMAND = [sys.executable, "-m", "mmbatch"]


def write_job(jobs, rows, **settings):
    pq.write_table(pa.Table.from_pylist(rows), jobs.folder / "in.parquet")
    job = jobs.settings(**{"input": "in.parquet", "output": "out", "progress": True, **settings})
    job = {key: str(value) if isinstance(value, Path) else value for key, value in job.items()}
    (jobs.folder / "job.yaml").write_text(yaml.safe_dump(job))
    return jobs.folder / "job.yaml"


def report_of(jobs):
    return json.loads((jobs.folder / "out" / "_mmbatch" / "report.json").read_text())


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def with_startup_code(folder, code):
    """An environment in which every Python process runs `code` first."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {**os.environ, "PYTHONPATH": str(folder)}


class Background:
    """Processes that are ended, by their ids, when the test is."""

    def __init__(self):
        self._processes = []

    def start(self, *command, **options):
        self._processes.append(subprocess.Popen(list(map(str, command)), **options))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
