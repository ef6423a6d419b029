"""A cascade on object questions at five tiles, beside vLLM and beside its own full answers."""

import argparse
import io
import json
import math
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image, ImageOps

from benchmarks.contenders import Timing, run_mmbatch, run_vllm
from mmbatch.jobs.run.steps.threshold import Calibration

TARGET = 2.0
FULL = {
    "model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "prompt": "{image}{question}",
    "processor": {"size": {"longest_edge": 1024}},
}
CHOICES = {"choices": ["yes", "no"]}
CHEAP = {"processor": {"do_image_splitting": False}}


def questions(folder: Path, count: int) -> pa.Table:
    """One for each photo. Half ask about an object that is in it. Crops and flips add photos."""
    labels = json.loads((folder / "labels.json").read_text())
    kinds = sorted({kind for own in labels.values() for kind in own})
    chance = random.Random(0)
    variants = [(name, number) for name in labels if labels[name] for number in range(4)]
    rows = []
    for name, number in chance.sample(variants, count):
        image = Image.open(folder / name).convert("RGB")
        image = ImageOps.mirror(image) if number % 2 else image
        image = ImageOps.crop(image, min(image.size) // 16 * (number // 2))
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        absent = [kind for kind in kinds if kind not in labels[name]]
        kind = chance.choice(chance.choice([labels[name], absent]))
        question = f"Does this image contain a {kind}?"
        rows.append({"image": {"bytes": buffer.getvalue(), "path": name}, "question": question})
    return pa.Table.from_pylist(rows)


def write_job(folder: Path, name: str, rows: pa.Table, keys: dict[str, object]) -> Path:
    pq.write_table(rows, folder / f"{name}.parquet")
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(FULL | keys | {"input": f"{name}.parquet"}))
    return folder / f"{name}.yaml"


def time_vllm(python: Path, rows: pa.Table, scratch: Path, modes: list[str]) -> float:
    """Seconds a row, in its better mode."""
    job = write_job(scratch, "peer", rows, {"max_tokens": 1})
    timings = [
        run_vllm(python, job, scratch / mode, *["--eager"] * (mode == "eager")) for mode in modes
    ]
    return min(timing.steady for timing in timings) / len(rows)


def describe(sample: Timing, later: Timing, first: int, further: int) -> None:
    cascade = later.report["cascade"]
    print(f"the sample: {first} rows both ways, in {sample.steady:.0f} s")
    print(f"{further} further rows: {later.steady / further:.2f} s each; {cascade}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, help="a folder with labels.json: for each file, its kinds of objects")
    add("--vllm", type=Path, metavar="PYTHON", help="of an environment with vLLM")
    add("--modes", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    add("--rows", type=int, default=300, help="after the sample")
    add("--peer-rows", type=int, default=32)
    add("--agreement", type=float, default=0.95)
    add("--precision", choices=["int8", "int8-full"], help="of the cheap stage")
    add("--keep", type=Path, metavar="FOLDER", help="to work in, in place of a temporary one")
    args = parser.parse_args()
    first = Calibration(args.agreement).rows_lacking
    rows = questions(args.photos, first + args.rows)
    keys = CHOICES | {"cascade": CHEAP | {"agreement": args.agreement, "precision": args.precision}}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = args.keep or Path(temporary)
        scratch.mkdir(exist_ok=True)
        job = write_job(scratch, "cascade", rows, keys)
        sample = run_mmbatch(job, scratch / "cascade", f"limit={first}")
        later = run_mmbatch(job, scratch / "cascade")
        describe(sample, later, first, args.rows)
        each = later.steady / args.rows
        if args.vllm:
            peer = time_vllm(args.vllm, rows.slice(first, args.peer_rows), scratch, args.modes)
            verdict = "met" if peer / each >= TARGET else "MISSED"
            print(
                f"vLLM: {peer:.2f} s a row; {peer / each:.2f}x; target: {TARGET}x; {verdict}",
                flush=True,
            )

        # On the same store, so only what the cascade has not encoded in full is.
        job = write_job(scratch, "full", rows.slice(first), CHOICES)
        full = run_mmbatch(job, scratch / "full", f"store={scratch / 'cascade' / 'store'}")
    same = sum(map(str.__eq__, later.responses[first:], full.responses))
    verdict = "met" if same >= args.agreement * args.rows else "MISSED"
    print(
        f"{same} of {args.rows} answers are the full ones; target: {args.agreement:.0%}; {verdict}"
    )
    seconds = full.report["seconds"]
    in_full = (
        seconds["encode"] / max(full.report["media_encoded"], 1) + seconds["generate"] / args.rows
    )
    if in_full > each:
        extra = max(0.0, sample.steady - first * in_full)
        rows_to_pay = first + math.ceil(extra / (in_full - each))
        print(
            f"in full, a row takes {in_full:.2f} s; the sample has paid off at {rows_to_pay} rows"
        )


if __name__ == "__main__":
    main()
