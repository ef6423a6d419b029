"""`--scheduler`, with workers on hosts of their own."""

import json
import os
import subprocess
import sys
import warnings
from importlib.metadata import version

import pytest

from mmbatch import JobError, RunError
from tests.support.jobs import questions, read_output
from tests.support.processes import COMMAND, report_of, wait_until, write_job

DASK = [sys.executable, "-m", "dask"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Host:
    def __init__(self, background, address="127.0.0.1", namespace=None):
        self.background, self.address = background, address
        self.prefix = ["ip", "netns", "exec", namespace] if namespace else []

    def start(self, *command, **options):
        return self.background.start(*self.prefix, *command, **options)

    def scheduler(self, folder):
        file = folder / "scheduler.json"
        self.start(*DASK, "scheduler", "--port", 0, "--scheduler-file", file, *self._own(), **QUIET)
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
        return self.start(*DASK, "worker", scheduler, *flags, *self._own(), env=variables, **QUIET)

    def _own(self):
        return [
            "--host",
            self.address,
            "--no-dashboard",
            "--dashboard-address",
            f"{self.address}:0",
        ]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts(background):
    """Three hosts on a bridge, which reach nothing else."""
    names = [f"mmbatch-{os.getpid()}-{number}" for number in range(3)]
    made = []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
            ip(f"-n {name} link set lo up")
        ip(f"-n {names[0]} link add hub type bridge")
        for number, name in enumerate(names):
            if number:
                ip(f"-n {names[0]} link add port{number} type veth peer name hub netns {name}")
                ip(f"-n {names[0]} link set port{number} master hub up")
            ip(f"-n {name} address add 10.77.0.{number + 1}/24 dev hub")
            ip(f"-n {name} link set hub up")
        found = [Host(background, f"10.77.0.{n + 1}", name) for n, name in enumerate(names)]
    except (OSError, subprocess.CalledProcessError):
        warnings.warn(
            "No network namespaces here: the hosts are processes on loopback.", stacklevel=1
        )
        found = [Host(background) for _ in names]
    yield found
    for name in made:
        ip(f"netns delete {name}")


def test_two_hosts_and_one_dies(jobs, hosts, tmp_path):
    rows = questions(200, 2)
    for index, row in enumerate(rows):  # paths that only the driver needs to reach
        (tmp_path / f"{index % 200}.png").write_bytes(row["image"])
        row["image"] = str(tmp_path / f"{index % 200}.png")
    scheduler, stores = hosts[0].scheduler(tmp_path), [tmp_path / "one", tmp_path / "two"]
    job = write_job(jobs, rows, scheduler=scheduler, store=None, commit_seconds=0, max_tokens=30)
    workers = [
        host.worker(
            scheduler, store.name, "model=1 decode=1", XDG_CACHE_HOME=store, OMP_NUM_THREADS=1
        )
        for host, store in zip(hosts[1:], stores, strict=True)
    ]
    driver = hosts[0].start(*COMMAND, "run", job, stderr=subprocess.PIPE, text=True)

    def has_encoded(store):
        data = store / "mmbatch" / "store" / "data.mdb"
        return driver.poll() is not None or (data.exists() and data.stat().st_size > 150_000)

    # The first to have stored a few dozen items is surely still at work.
    (doomed, *_) = wait_until(lambda: [n for n, store in enumerate(stores) if has_encoded(store)])
    workers[doomed].kill()
    errors = driver.communicate(timeout=300)[1]
    assert (driver.returncode, f"{stores[doomed].name} is gone" in errors) == (0, True), errors
    assert report_of(jobs)["worker_losses"] >= 1
    assert read_output(tmp_path / "out") == jobs.run(rows, max_tokens=30).rows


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
