"""Starts the local cluster's supervisor, whose imports are the longest part of a run's start.

This module imports nothing heavy, so that the driver can start the supervisor first, and do its
own imports and checks meanwhile.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar

SERVED = "served"


class SupervisorProcess:
    """The driver's end of `supervisor.py`, whose docstring lists the orders."""

    def __init__(self, *, served: bool = False) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="mmbatch-")
        arguments = [self._scratch.name, SERVED] if served else [self._scratch.name]
        self._process = subprocess.Popen(
            # -P keeps files in the working directory from shadowing libraries.
            [sys.executable, "-P", "-m", "mmbatch.jobs.cluster.supervisor", *arguments],
            stdin=subprocess.PIPE,
            stdout=2,  # standard output is for the summary
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the driver, which commits first
            env=_worker_environment(),
        )
        self.pid = self._process.pid
        self._is_closed = False

    def poll(self) -> int | None:
        """Its exit status, once it has ended."""
        return self._process.poll()

    def order(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the next poll reports it
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        # Its own process group holds only it and its workers. It may still be importing.
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.communicate()
        self._scratch.cleanup()


_early: ContextVar[SupervisorProcess | None] = ContextVar("early", default=None)


@contextmanager
def supervisor_started_early() -> Iterator[None]:
    """For a command that has yet to read its job, and will most likely need one."""
    try:
        supervisor = SupervisorProcess()
    except OSError:  # a run that needs one tries again, and says why
        yield
        return
    with closing(supervisor):
        token = _early.set(supervisor)
        try:
            yield
        finally:
            _early.reset(token)


def start_supervisor(scheduler: str | None, *, served: bool) -> SupervisorProcess | None:
    """The one that was started early, if it suits. A job with a `scheduler` needs none."""
    early = _early.get()
    _early.set(None)
    if early and not (scheduler or served):
        return early
    if early:
        early.close()
    return None if scheduler else SupervisorProcess(served=served)


def _worker_environment() -> dict[str, str]:
    defaults = {
        "TRANSFORMERS_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        # oneDNN keeps compiled code for each number of rows it has seen: 400 MB by default.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96",
        "LRU_CACHE_CAPACITY": "96",
        # glibc would map and unmap each large activation, and pay its page faults every time.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, where the system offers them
    }
    # OpenMP would spin for milliseconds at each barrier, on a core that the thread which it waits
    # for may need. This is about 0.1 ms, which still spans the gaps within a step.
    if "OMP_WAIT_POLICY" not in os.environ:
        defaults["GOMP_SPINCOUNT"] = "3000"
    return {**defaults, **os.environ, "OPENBLAS_NUM_THREADS": "1"}
