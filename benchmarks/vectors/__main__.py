"""SigLIP's vectors beside transformers', and what `search` and `duplicates` find with them."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import mmbatch
from benchmarks.measure import measure
from benchmarks.vectors.million import time_duplicates
from mmbatch.jobs.vectors.duplicates import write_duplicates
from mmbatch.jobs.vectors.search import search

MODEL = "google/siglip-base-patch16-224"
PARTS = ("speed", "search", "copies", "million")
COPIES = ((0.5, "jpg", 70), (0.25, "jpg", 85), (1.0, "jpg", 25), (0.75, "webp", 60))
"""A share of each side, a format and a quality."""


def embed(photos: Path, output: Path, store: Path, precision: str = "float32") -> float:
    """Returns the seconds after start-up."""
    flags = ["--input", photos / "*.*[gp]", "--model", MODEL, "--precision", precision]
    measure(
        [
            sys.executable,
            "-m",
            "mmbatch",
            "encode",
            *flags,
            "--embeddings",
            output,
            "--store",
            store,
        ]
    )
    seconds = json.loads((output / "_mmbatch" / "report.json").read_text())["seconds"]
    return float(seconds["total"] - seconds["startup"])


def judge(measure: str, target: str, is_met: bool) -> None:
    print(f"{measure}; target: {target}; {'met' if is_met else 'MISSED'}", flush=True)


def speed(photos: Path, scratch: Path, rounds: int) -> None:
    seconds: dict[str, list[float]] = {"transformers": [], "float32": [], "int8": []}
    for number in range(rounds):
        measure(
            [sys.executable, "-m", "benchmarks.vectors.plain", MODEL, photos, scratch / "plain"]
        )
        plain = np.load(scratch / "plain.npz")
        seconds["transformers"].append(float(plain["steady"]))
        for precision in ("float32", "int8"):
            output = scratch / f"{precision}-{number}"
            seconds[precision].append(embed(photos, output, scratch / f"store-{number}", precision))
    print({name: [round(one, 1) for one in own] for name, own in seconds.items()})
    for precision in ("float32", "int8"):
        vectors = np.array(mmbatch.read(scratch / f"{precision}-0")["embedding"].to_pylist())
        least = (vectors * plain["vectors"]).sum(1).min()
        ratio = median(seconds["transformers"]) / median(seconds[precision])
        judge(f"{precision}: {ratio:.2f}x transformers in float32", "1.5x", ratio >= 1.5)
        if precision == "float32":
            judge(f"float32: the least cosine is {least:.7f}", "0.9999", least >= 0.9999)
        else:
            print(f"{precision}: the least cosine is {least:.4f}")


def search_by_name(photos: Path, scratch: Path) -> None:
    embed(photos, scratch / "search", scratch / "store-0")
    labels = json.loads((photos / "labels.json").read_text())
    kinds = sorted({own[0] for own in labels.values() if own})
    for form in ("{}", "a photo of a {}"):
        firsts = [search(str(scratch / "search"), form.format(kind), top=1)[0] for kind in kinds]
        right = sum(kind in labels[row["path"]] for kind, row in zip(kinds, firsts, strict=True))
        judge(
            f"{form!r} puts a right photo first for {right} of {len(kinds)} kinds",
            "31",
            right >= 31,
        )


def copies(photos: Path, scratch: Path) -> None:
    folder = scratch / "with-copies"
    folder.mkdir()
    files = sorted(photos.glob("*.jpg"))
    for number, file in enumerate(files):
        shutil.copy(file, folder)
        share, ending, quality = COPIES[number % len(COPIES)]
        image = Image.open(file).convert("RGB")
        smaller = image.resize((round(share * image.width), round(share * image.height)))
        smaller.save(folder / f"{file.stem}.copy.{ending}", quality=quality)
    embed(folder, scratch / "copies", scratch / "store-0")
    write_duplicates(str(scratch / "copies"), str(scratch / "groups.parquet"), None, overwrite=True)
    rows = pq.read_table(scratch / "groups.parquet").to_pylist()
    pairs = {(row["path"].split(".")[0], row["group"]) for row in rows}
    grouped = len(rows) - len(pairs)
    joined = len(pairs) - len({row["group"] for row in rows})
    is_met = grouped == len(files) and not joined
    judge(
        f"{grouped} of {len(files)} copies grouped; {joined} other photos joined",
        "all; none",
        is_met,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, help="a folder with labels.json: for each file, its kinds of objects")
    add("--only", nargs="+", default=PARTS, choices=PARTS)
    add("--rounds", type=int, default=3)
    add("--rows", type=int, default=1_000_000, help="for `million`")
    args = parser.parse_args()
    photos = args.photos.absolute()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if "speed" in args.only:
            speed(photos, scratch, args.rounds)
        if "search" in args.only:
            search_by_name(photos, scratch)
        if "copies" in args.only:
            copies(photos, scratch)
        if "million" in args.only:
            time_duplicates(scratch, args.rows)


if __name__ == "__main__":
    main()
