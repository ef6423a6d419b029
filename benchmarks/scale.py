"""Time and memory as the input grows. A tiny checkpoint leaves only mmbatch's own costs."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import measure
from mmbatch import Job
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.ingest import Ingestion
from mmbatch.jobs.run.preflight import make_scanner, open_input
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.stats import RunStats
from mmbatch.pipeline.stages.ordering import RequestQueue

PROMPT = "{image}{question}"
GROUP_ROWS = 50_000


def write_rows(path: Path, count: int, images: int) -> Path:
    """Distinct questions, on `images` distinct pictures of 8 by 8 pixels that lie far apart."""
    schema = pa.schema({"id": pa.int64(), "image": pa.binary(), "question": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, count, GROUP_ROWS):
            ids = range(start, min(start + GROUP_ROWS, count))
            pictures = [b"P6 8 8 255\n" + (n % images).to_bytes(8) * 24 for n in ids]
            writer.write_table(
                pa.table([ids, pictures, [f"Is it {n}?" for n in ids]], schema=schema)
            )
    return path


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def growth(folder: Path) -> None:
    from tests.support import tiny

    model, runs = tiny.smolvlm(folder / "model"), []
    for count in (10_000, 100_000):
        rows = write_rows(folder / f"{count}.parquet", count, count // 10)
        places = [
            "--input",
            rows,
            "--output",
            folder / f"out{count}",
            "--store",
            folder / f"store{count}",
        ]
        settings = ("max_tokens=2", "progress=false", "processor.do_image_splitting=false")
        flags = ["--model", model, "--prompt", PROMPT, *(f"--set={one}" for one in settings)]
        runs.append(measure([sys.executable, "-m", "mmbatch", "run", *places, *flags]))
        print(f"  {count:,} rows: {runs[-1].seconds:.1f} s, {runs[-1].private_mib:.0f} MiB private")
    slower, larger = runs[1].seconds / runs[0].seconds, runs[1].private_mib / runs[0].private_mib
    met = verdict(slower <= 11 and larger <= 1.3)
    print(f"growth: {slower:.1f}x the time, {larger:.2f}x the memory; {met}: 11x, 1.3x")


def scan(folder: Path) -> None:
    rate, peak = _in_own_process(write_rows(folder / "many.parquet", 5_000_000, 5_000_000))
    met = verdict(rate >= 20_000 and peak < 2048)
    print(
        f"scan: 5 million rows at {rate:,.0f} a second, in {peak:.0f} MiB; {met}: 20,000, 2048 MiB"
    )


def row_group(folder: Path) -> None:
    def cell() -> pa.Array:
        return pa.array([{"bytes": os.urandom(2_200_000), "path": None}], kind)

    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table(
        {"image": pa.chunked_array([cell() for _ in range(1000)]), "question": ["?"] * 1000}
    )
    pq.write_table(table, folder / "large.parquet", row_group_size=len(table))
    del table
    _, peak = _in_own_process(folder / "large.parquet")
    print(f"row group: 2.2 GB read in {peak:.0f} MiB; {verdict(peak < 1536)}: 1536 MiB")


def _in_own_process(rows: Path) -> tuple[float, float]:
    command = [sys.executable, "-m", "benchmarks.scale", "--scan-file", rows]
    rate, peak = subprocess.run(command, check=True, capture_output=True).stdout.split()
    rows.unlink()
    return float(rate), float(peak)


def scan_and_order(path: str) -> None:
    """Prints rows a second up to the first parcel, and the peak resident MiB."""
    started = time.perf_counter()
    job = Job(input=path, model="none", prompt=PROMPT)
    rows, columns = open_input(job, None)
    kept = KeptColumns(pa.schema(map(rows.schema.field, columns.kept)))
    progress = ProgressDisplay(enabled=False)
    ingestion = Ingestion(Ledger(), RequestQueue(), kept, RunStats(started), progress)
    ingestion.run(rows, make_scanner(job, rows, columns, {}), None)
    assert ingestion.queue.next_parcel(8)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(
        ingestion.ledger.row_count / (time.perf_counter() - started),
        int(status["VmHWM"].split()[0]) / 1024,
    )


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        "growth": growth,
        "scan": scan,
        "row-group": row_group,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--scan-file", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.scan_file:
        scan_and_order(args.scan_file)
        return
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
