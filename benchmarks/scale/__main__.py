"""Measures mmbatch on large inputs of its own making, and holds each figure against its target."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.scale.bench import Bench, note
from benchmarks.scale.crashes import crashes
from benchmarks.scale.driver_bytes import driver_bytes
from benchmarks.scale.driver_cpu import driver_cpu
from benchmarks.scale.growth import driver_memory, first_commit, row_group
from benchmarks.scale.hosts import four_hosts
from benchmarks.scale.idle_night import idle_night
from benchmarks.scale.kills import kills
from benchmarks.scale.long_files import long_files
from benchmarks.scale.processes import RELEASE
from benchmarks.scale.scratch import scratch
from benchmarks.scale.small_store import small_store

PARTS = {
    "driver-cpu": driver_cpu,
    "driver-bytes": driver_bytes,
    "first-commit": first_commit,
    "driver-memory": driver_memory,
    "row-group": row_group,
    "scratch": scratch,
    "idle-night": idle_night,
    "small-store": small_store,
    "long-files": long_files,
    "crashes": crashes,
    "kills": kills,
    "hosts": four_hosts,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies the sizes; the targets are for 1"
    )
    parser.add_argument("--release", type=Path, help=f"a folder with {RELEASE}; by default, git's")
    args = parser.parse_args()
    missed = 0
    for name in args.only:
        started = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="scale-") as folder:
            bench = Bench(Path(folder), args.scale, args.release and args.release.resolve())
            try:
                PARTS[name](bench)
            except (SystemExit, TimeoutError) as failure:  # the other parts still run
                bench.verdict(f"{failure}\n{name}: it failed", "it runs", met=False)
        missed += bench.missed
        note(f"{name} took {time.perf_counter() - started:.0f} s at scale {args.scale:g}")
    raise SystemExit(1 if missed else 0)


if __name__ == "__main__":
    main()
