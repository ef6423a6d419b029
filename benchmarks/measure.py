"""Times a command, and samples the memory of all its processes."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

SAMPLE_SECONDS = 2.0  # a sample stalls the processes that it reads
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    private_mib: float  # the peak of the summed USS
    shared_once_mib: float  # the peak of the summed PSS


def measure(command: list[object]) -> Measurement:
    started, private, proportional = time.perf_counter(), 0, 0
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, env=os.environ | NO_TELEMETRY
    )
    while True:
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(SAMPLE_SECONDS):
                raise SystemExit(f"{command} ended with status {status}")
            return Measurement(time.perf_counter() - started, private / 2**20, proportional / 2**20)
        with suppress(psutil.NoSuchProcess):
            usage = [one.memory_full_info() for one in [process, *process.children(recursive=True)]]
            private = max(private, sum(one.uss for one in usage))
            proportional = max(proportional, sum(getattr(one, "pss", one.uss) for one in usage))
