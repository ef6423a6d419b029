"""Phi-4's throughput by step budget: a tiny checkpoint, long image prompts and a warm store."""

import tempfile
from pathlib import Path

import pyarrow as pa

import mmbatch
from tests.support import tiny
from tests.support.media import photo

BUDGETS = (None, 512, 1024, 2048, 4096, 8192, 16384)
ROUNDS = 7
TARGET = 0.9


def main() -> None:
    rates: dict[int | None, list[float]] = {budget: [] for budget in BUDGETS}
    with tempfile.TemporaryDirectory() as scratch:
        job = {
            "input": pa.table({"image": [photo(seed, (1792, 1344)) for seed in range(12)]}),
            "output": Path(scratch) / "output",
            "store": Path(scratch) / "store",
            "model": tiny.phi4(Path(scratch) / "model", context=65_536),
            "prompt": "{image}Describe this image in detail.",
            "processor": {"dynamic_hd": 12},
            "max_tokens": 16,
            "scheduler": "inline",
        }
        mmbatch.run(job, progress=False)
        for budget in BUDGETS * ROUNDS:
            report = mmbatch.run(
                job, engine={"batch_tokens": budget}, overwrite=True, progress=False
            )
            rates[budget].append(report["prompt_tokens"] / report["seconds"]["generate"])
    # The best of the rounds, since a busy machine only ever slows one.
    best = {budget: max(values) for budget, values in rates.items()}
    ratio = best[None] / max(best.values())
    verdict = f"{'met' if ratio >= TARGET else 'MISSED'}: {TARGET:.0%}"
    print(f"step budget: the default has {ratio:.0%} of the best throughput; target {verdict}")
    print(f"  {report['prompt_tokens'] // report['rows']} tokens a prompt; tokens/s by budget:")
    print("  " + ", ".join(f"{budget or 'default'}: {rate:.0f}" for budget, rate in best.items()))


if __name__ == "__main__":
    main()
