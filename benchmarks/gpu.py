"""The GPU's fast path beside the portable one and transformers, on random weights. No network."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

from benchmarks.compare import compare
from benchmarks.contenders import run_mmbatch, run_transformers
from tests.support import tiny
from tests.support.media import photo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--allow-cpu", action="store_true", help="to try the benchmark itself")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.allow_cpu):
        raise SystemExit("torch sees no GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.smolvlm(Path(scratch) / "model", full_size=True)
        for name, (rows_a_photo, max_tokens) in {"captions": (1, 64), "shared": (8, 4)}.items():
            photos = [photo(seed, (512, 384)) for seed in range(-(-args.rows // rows_a_photo))]
            rows = [
                {"image": {"bytes": photos[n % len(photos)]}, "question": f"Is there a {n}?"}
                for n in range(args.rows)
            ]
            job = Path(scratch) / f"{name}.yaml"
            pq.write_table(pa.Table.from_pylist(rows), job.with_suffix(".parquet"))
            keys = {"input": f"{name}.parquet", "model": str(model), "max_tokens": max_tokens}
            keys |= {"prompt": "{image}{question}", "processor": {"do_image_splitting": False}}
            job.write_text(yaml.safe_dump(keys))
            contenders = {
                "mmbatch": partial(run_mmbatch, job),
                "mmbatch, portable": partial(run_mmbatch, job, MMBATCH_KERNELS="portable"),
                "transformers": partial(run_transformers, job),
            }
            for line in compare(name, contenders, args.rounds):
                print(line, flush=True)


if __name__ == "__main__":
    main()
