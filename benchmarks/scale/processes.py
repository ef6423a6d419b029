"""Starts mmbatch and Dask from a given source tree, and ends what it has started."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.measure import NO_TELEMETRY, CommandFailed
from benchmarks.scale.data import PROMPT

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "ea2282d"
TINY_MODEL = ROOT / "tests/fixtures/format-1/model"
INSTANT = Path(__file__).resolve().parent / "instant"
SAMPLE_SECONDS = 0.1


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        raise SystemExit(f"git has no {RELEASE} here. Pass a folder that holds it as --release.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def wait_until(condition: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s in vain")
        time.sleep(0.02)
    return result


class Process:
    """A command whose figures can still be read from /proc after it has ended."""

    def __init__(self, command: Sequence[object], folder: Path, variables: dict[str, str]) -> None:
        self.command = list(map(str, command))
        descriptor, self._log = tempfile.mkstemp(".log", dir=folder)
        self.started = time.perf_counter()
        self._popen = subprocess.Popen(
            self.command, cwd=folder, env=variables, stdout=descriptor, stderr=descriptor
        )
        os.close(descriptor)
        self.pid = self._popen.pid
        self.seconds = 0.0
        self.cpu_seconds = 0.0  # without its children's

    @property
    def is_running(self) -> bool:
        if self._popen.returncode is not None:
            return False
        return not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    @property
    def printed(self) -> str:
        return Path(self._log).read_text(errors="replace")

    def family(self) -> list[psutil.Process]:
        if self._popen.returncode is not None:
            return []
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def finish(self, sample: Callable[[], object] = lambda: None) -> Self:
        """Calls `sample` until the command ends. It must end well."""
        while self.is_running:
            sample()
            time.sleep(SAMPLE_SECONDS)
        self.seconds = time.perf_counter() - self.started
        times = psutil.Process(self.pid).cpu_times()
        self.cpu_seconds = times.user + times.system
        status = self._popen.wait()
        if status:
            raise CommandFailed(f"{self.printed[-3000:]}\n{self.command} ended with {status}")
        return self

    def kill(self) -> None:
        """Only this process. Its children must notice by themselves."""
        self._popen.kill()
        self._popen.wait()

    def close(self) -> None:
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._popen.wait()


class Host:
    """Runs commands of one source tree, with a temporary folder and a cache of their own."""

    def __init__(self, folder: Path, tree: Path = ROOT, *, instant: bool = True) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="host-", dir=folder))
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.address = "127.0.0.1"
        self.prefix: list[object] = []  # of each command
        self.processes: list[Process] = []
        paths = [INSTANT, tree / "src"] if instant else [tree / "src"]
        self.variables = {
            **os.environ,
            **NO_TELEMETRY,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TMPDIR": str(self.temporary),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        # Compiled kernels are shared, or each host would build its own.
        kernels = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mmbatch/kernels"
        )
        kernels.mkdir(parents=True, exist_ok=True)
        (self.folder / "cache/mmbatch").mkdir(parents=True)
        (self.folder / "cache/mmbatch/kernels").symlink_to(kernels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in reversed(self.processes):
            process.close()

    def python(self, *arguments: object, **variables: object) -> Process:
        environment = self.variables | {name: str(value) for name, value in variables.items()}
        command = [*self.prefix, sys.executable, *arguments]
        self.processes.append(Process(command, self.folder, environment))
        return self.processes[-1]

    def run(self, rows: Path, output: Path, **keys: object) -> Process:
        """Starts `mmbatch run`, on the local cluster unless a `scheduler` is given."""
        job = {
            "input": rows,
            "output": output,
            "model": TINY_MODEL,
            "prompt": PROMPT,
            "keep": ["id"],
            "device": "cpu",
            "precision": "float32",
            "max_tokens": 4,
            "progress": False,
            **keys,
        }
        file = self.folder / f"job-{len(self.processes)}.yaml"
        file.write_text(json.dumps(job, default=str))
        return self.python("-m", "mmbatch", "run", file)

    def start_scheduler(self) -> str:
        """Returns its address."""
        file = self.folder / f"scheduler-{len(self.processes)}.json"
        self._dask("scheduler", "--port", 0, "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        return json.loads(file.read_text())["address"]

    def start_worker(self, scheduler: str, name: str, roles: str, **variables: object) -> Process:
        flags = ["--name", name, "--resources", roles, "--nthreads", 1, "--memory-limit", 0]
        return self._dask("worker", scheduler, *flags, "--no-nanny", **variables)

    def start_cluster(self) -> str:
        """A scheduler, a decode worker and a model worker. Returns the scheduler's address."""
        scheduler = self.start_scheduler()
        workers = [self.start_worker(scheduler, role, f"{role}=1") for role in ("decode", "model")]
        wait_until_joined(workers)
        return scheduler

    def _dask(self, *arguments: object, **variables: object) -> Process:
        own = ["--host", self.address, "--no-dashboard", "--dashboard-address", f"{self.address}:0"]
        return self.python("-m", "dask", *arguments, *own, **variables)


def wait_until_joined(workers: list[Process]) -> None:
    wait_until(lambda: all("Registered to" in worker.printed for worker in workers))


def report_of(output: Path) -> dict[str, Any]:
    return json.loads((output / "_mmbatch/report.json").read_text())
