"""SIGKILL for drivers, workers and shards at seeded moments. No row may be lost or doubled."""

import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import pyarrow.parquet as pq

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note
from benchmarks.scale.processes import Host, Process, report_of, wait_until

Victim = Literal["driver", "worker", "shard"]

ROWS = 6000
KILLS_EACH = 10
SHARDS = 3
MOST_JOBS = 5  # a job may end before all its kills; then another starts
WORKER_NAMES = ("mmbatch-model", "mmbatch-decode")


def kills(bench: Bench) -> None:
    """With the tiny checkpoint's real stages and store, on the local cluster."""
    wanted = bench.scaled(KILLS_EACH)
    total = 0
    faults = []
    with Host(bench.folder, instant=False) as host:
        job = KilledJob(bench, host, bench.scaled(ROWS))
        for seed, victim in enumerate(("driver", "worker", "shard")):
            made, found = job.kill(victim, wanted, seed)
            note(f"{made} kills of a {victim}: {', '.join(found) or 'as a clean run'}")
            total += made
            faults += found
    figure = f"{total} real kills: {len(faults)} faults"
    bench.verdict(figure, f"none in {3 * wanted}", total == 3 * wanted and not faults)


class KilledJob:
    """A job with the answers of its clean run."""

    def __init__(self, bench: Bench, host: Host, rows: int, **keys: object) -> None:
        self._bench = bench
        self._host = host
        self._rows = rows
        self._keys = {"commit_seconds": 0.1, **keys}
        self._file = data.in_parquet(bench.folder, rows, data.thumbnail)
        clean = bench.new_output()
        self._start(clean, None).finish()
        self._clean_rows = data.read_rows(clean)

    def kill(self, victim: Victim, wanted: int, seed: int) -> tuple[int, list[str]]:
        """Returns the number of kills that it made, and the faults that it found."""
        rng = random.Random(seed)
        shards = [f"{number}/{SHARDS}" for number in range(SHARDS)] if victim == "shard" else [None]
        made = 0
        faults = []
        for _ in range(MOST_JOBS):
            output = self._bench.new_output()
            runs = {shard: self._start(output, shard) for shard in shards}
            committed = 0  # at the last kill of a driver
            while made < wanted:
                self._wait_for_moment(output, list(runs.values()), self._rows // (wanted + 1), rng)
                running = [shard for shard, run in runs.items() if run.is_running]
                if not running:
                    break
                shard = rng.choice(running)
                if victim == "worker":
                    made += _kill_worker(runs[shard], rng.choice(WORKER_NAMES))
                    continue
                runs[shard].kill()
                made += 1
                if victim == "driver":  # now nothing writes, so this is what a reader would see
                    faults += _doubled(output)
                    committed = max(committed, data.committed_rows(output))
                runs[shard] = self._start(output, shard)
            for run in runs.values():
                run.finish()
            faults += data.check_output(output, self._rows, self._clean_rows.__getitem__)
            redone = committed - report_of(output)["rows_reused"]
            if redone > 0:
                faults.append(f"{redone:,} committed rows answered again")
            if made == wanted:
                break
        return made, faults

    def _start(self, output: Path, shard: str | None) -> Process:
        store = output.with_name(f"store-of-{output.name}")
        return self._host.run(self._file, output, shard=shard, store=store, **self._keys)

    def _wait_for_moment(
        self, output: Path, runs: list[Process], most_rows: int, rng: random.Random
    ) -> None:
        """Mostly soon after some more rows are committed, and otherwise during start-up."""
        goal = data.committed_rows(output) + rng.randint(1, most_rows)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 3))
            return
        wait_until(
            lambda: data.committed_rows(output) >= goal or not any(run.is_running for run in runs),
            seconds=600,
        )
        time.sleep(rng.uniform(0, 0.1))


def _kill_worker(run: Process, name: str) -> bool:
    """Waits until there is such a worker. False if the run ends first."""
    while run.is_running:
        for process in run.family():
            with suppress(psutil.NoSuchProcess):
                if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    return True
        time.sleep(0.05)
    return False


def _doubled(output: Path) -> list[str]:
    times: Counter[int] = Counter()
    for part in output.glob("*.parquet"):
        times.update(pq.read_table(part, columns=["id"])["id"].to_pylist())
    doubled = times.total() - len(times)
    return [f"{doubled:,} rows doubled right after a kill"] if doubled else []
