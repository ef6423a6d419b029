"""Runs the benchmark's parts, each within a time limit of its own, and all within one."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

from benchmarks.measure import NO_TELEMETRY

GRACE_SECONDS = 8  # in which a run that is stopped commits its rows, and writes its report


class Budget:
    def __init__(self, seconds: float, environment: dict[str, str]) -> None:
        self._end = time.monotonic() + seconds
        self._environment = os.environ | NO_TELEMETRY | environment

    def run(self, title: str, command: list[object], seconds: float) -> bool:
        """Whether it succeeded. What a command prints is shown only if it did not."""
        started = time.monotonic()
        seconds = min(seconds, self._end - started - GRACE_SECONDS)
        if seconds <= 0:
            print(f"  {title}: left out, for lack of time", flush=True)
            return False
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            status = self._status(command, seconds, log.fileno())
            taken = time.monotonic() - started
            if status == 0:
                print(f"  {title}: done in {taken:.0f} s", flush=True)
                return True
            log.seek(0)
            ending = "stopped" if status is None else f"FAILED with status {status}"
            print(f"  {title}: {ending} after {taken:.0f} s\n{log.read()[-2000:]}", flush=True)
            return False

    def _status(self, command: list[object], seconds: float, log: int) -> int | None:
        """None if its time ran out."""
        words = list(map(str, command))
        process = subprocess.Popen(
            words, stdout=log, stderr=log, env=self._environment, start_new_session=True
        )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return None
        finally:
            with suppress(ProcessLookupError):  # its children must not keep the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
