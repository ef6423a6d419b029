"""The supervisor starts before the driver's imports, and serves only a job that it suits."""

import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from mmbatch.jobs.cluster.launch import (
    SupervisorProcess,
    start_supervisor,
    supervisor_started_early,
)


def children():
    return {child.pid for child in psutil.Process().children()}


def test_the_command_imports_nothing_slow_before_the_supervisor_starts():
    script = "import sys, mmbatch.jobs.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"typer", "pydantic", "numpy", "pyarrow", "dask"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("scheduler", "served", "is_used"),
    [(None, False, True), (None, True, False), ("inline", False, False)],
)
def test_an_early_supervisor_is_used_or_ended(scheduler, served, is_used):
    before = children()
    with supervisor_started_early():
        (early,) = children() - before
        supervisor = start_supervisor(scheduler, served=served)
        assert (early in children()) == is_used
        assert (supervisor is None) == bool(scheduler)
        if supervisor:
            assert (supervisor.pid == early) == is_used
            supervisor.close()
    assert children() == before


def test_a_command_that_is_refused_leaves_no_supervisor(command):
    before = children()
    assert command("run", "missing.yaml")[0] == 2
    assert children() == before


def test_it_writes_to_the_standard_error_that_the_driver_has_at_the_join():
    """The progress bar puts a pipe there, after the supervisor has started."""
    reading, writing = os.pipe()
    own = os.dup(2)
    with closing(SupervisorProcess(served=True)) as supervisor:
        os.dup2(writing, 2)
        try:
            supervisor.order("join unused")
            deadline = time.monotonic() + 60
            while not os.path.samestat(os.stat(f"/proc/{supervisor.pid}/fd/2"), os.fstat(writing)):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            os.dup2(own, 2)
            for descriptor in (reading, writing, own):
                os.close(descriptor)


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(monkeypatch, chosen, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    with closing(SupervisorProcess(served=True)) as supervisor:
        assert psutil.Process(supervisor.pid).environ().get("GOMP_SPINCOUNT") == spins
