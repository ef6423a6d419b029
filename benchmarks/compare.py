"""Times mmbatch beside plain transformers: whole processes, back to back, from an empty store."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.measure import measure
from mmbatch.jobs.demo import write_demo
from mmbatch.jobs.job_file import load_job
from mmbatch.models.checkpoint import find_checkpoint

SPEED_TARGETS = {"unique": 1.7, "questions": 7.0}
MEMORY_TARGET_MIB = 3072


def compare(job: Path, scratch: Path) -> str:
    settings = load_job(job, {})
    find_checkpoint(settings.model, settings.revision)  # no side is timed downloading
    output, plain_output = scratch / "output", scratch / "plain.parquet"
    flags = ["--output", output, "--store", scratch / "store", "--set", "progress=false"]
    ours = measure([sys.executable, "-m", "mmbatch", "run", job, *flags])
    baseline = Path(__file__).with_name("plain_transformers.py")
    plain = measure([sys.executable, baseline, job, plain_output])
    report = json.loads((output / "_mmbatch" / "report.json").read_text())
    answers = pq.read_table(output).sort_by("row_index")["response"].to_pylist()
    expected = pq.read_table(plain_output)["response"].to_pylist()
    same = sum(one == other for one, other in zip(answers, expected, strict=True))
    ratio, target = plain.seconds / ours.seconds, SPEED_TARGETS.get(job.stem)
    met = target and ratio >= target and ours.private_mib < MEMORY_TARGET_MIB
    verdict = (
        f"{'met' if met else 'MISSED'}: {target}x, {MEMORY_TARGET_MIB} MiB" if target else "none"
    )
    return (
        f"{job.stem} ({report['device']}, {report['precision']}): {ratio:.2f}x; target {verdict}\n"
        f"  mmbatch       {ours.seconds:7.1f} s {ours.private_mib:6.0f} MiB private "
        f"({ours.shared_once_mib:.0f} with shared pages)\n"
        f"  transformers  {plain.seconds:7.1f} s {plain.private_mib:6.0f} MiB private\n"
        f"  {same}/{len(answers)} equal answers; {report['media_encoded']} items encoded; "
        f"{report['prefill_tokens'] / report['prompt_tokens']:.1%} of prompt tokens computed\n"
        f"  seconds: {report['seconds']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="NAME.yaml jobs; else the demo's")
    parser.add_argument("--only", nargs="+", default=list(SPEED_TARGETS), metavar="NAME")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = (
            [args.folder / f"{name}.yaml" for name in args.only]
            if args.folder
            else [write_demo(Path(scratch) / "drawn")]
        )
        for job in jobs:
            print(compare(job, Path(scratch) / job.stem), flush=True)


if __name__ == "__main__":
    main()
