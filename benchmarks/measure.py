"""Times a command, and samples the memory of all its processes."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

SAMPLE_SECONDS = 2.0  # a sample stalls the processes that it reads
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class CommandFailed(SystemExit):
    """Unless it is caught, it ends the benchmark with the command's last words."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    private_mib: float  # the peak of the summed USS
    shared_once_mib: float  # the peak of the summed PSS


def measure(command: list[object], environment: dict[str, str] | None = None) -> Measurement:
    """What the command prints is shown only if it fails."""
    started, private, proportional = time.perf_counter(), 0, 0
    variables = os.environ | NO_TELEMETRY | (environment or {})
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=variables)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(SAMPLE_SECONDS)
                break
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                usage = [one.memory_full_info() for one in family]
                private = max(private, sum(one.uss for one in usage))
                proportional = max(proportional, sum(getattr(one, "pss", one.uss) for one in usage))
        if status:
            log.seek(0)
            raise CommandFailed(f"{log.read()[-3000:]}\n{command} ended with status {status}")
    return Measurement(time.perf_counter() - started, private / 2**20, proportional / 2**20)
