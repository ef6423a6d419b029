"""Samples the share of the time in which a kernel runs on the GPU, as nvidia-smi gives it."""

import subprocess
import threading
import time
from contextlib import suppress
from statistics import mean

SAMPLE_SECONDS = 0.25


class BusySamples:
    def __init__(self, gpu: str | None) -> None:
        """`gpu` is its UUID. Without one, nothing is sampled."""
        self._samples: list[tuple[float, float]] = []
        self._closed = threading.Event()
        if gpu:
            threading.Thread(target=self._sample, args=[gpu], daemon=True).start()

    def share(self, start: float, end: float) -> float | None:
        """Between two values of `time.time`. None if there is no sample, as on a MIG slice."""
        shares = [share for moment, share in self._samples if start <= moment <= end]
        return mean(shares) if shares else None

    def close(self) -> None:
        self._closed.set()

    def _sample(self, gpu: str) -> None:
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={gpu}"]
        while not self._closed.wait(SAMPLE_SECONDS):
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                percent = float(subprocess.check_output(["nvidia-smi", *query], timeout=10))
                self._samples.append((time.time(), percent / 100))
