"""How much a run slows down beside busy processes, against its fair share of the cores."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.contenders import run_mmbatch

BUSY_FOR_EACH_CORE = 2
LIBGOMP_SPINS = "300000"  # its own default


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--limit", type=int, default=8, help="rows")
    args = parser.parse_args()

    def steady(**environment: str) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            return run_mmbatch(args.job, Path(scratch), f"limit={args.limit}", **environment).steady

    alone = steady()
    print(f"alone: {alone:.1f} s; a fair share would take {1 + BUSY_FOR_EACH_CORE}x that")
    with busy_processes(BUSY_FOR_EACH_CORE * len(psutil.Process().cpu_affinity())):
        print(f"beside busy processes: {steady() / alone:.1f}x", flush=True)
        print(f"with OpenMP's usual spinning: {steady(GOMP_SPINCOUNT=LIBGOMP_SPINS) / alone:.1f}x")


if __name__ == "__main__":
    main()
