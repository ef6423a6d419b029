"""Who runs each workload, and the targets, as ratios between them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import Timing, run_mmbatch, run_transformers, run_vllm
from mmbatch.models.hardware import choose_placement

NAMES = ("unique", "questions", "video", "rerun", "scattered", "speech", "accuracy", "pages")
# One photo of `questions`: its embeddings, and the KV of its longest row.
PHOTO_EMBEDDINGS, PHOTO_TOKENS = 320, 520
PHOTOS_CACHED = 4

Contender = Callable[[Path], Timing]
"""Takes an empty folder."""


class Target(NamedTuple):
    """`ours` should take at most 1/`ratio` of what `theirs` takes."""

    ours: str
    theirs: str
    measure: str
    ratio: float


def targets_of(name: str) -> list[Target]:
    earlier = {"unique": 1.7, "questions": 7.0}
    own = {
        "rerun": [Target("mmbatch", "vLLM, disk cache", "whole", 3)],
        "scattered": [Target("mmbatch", "vLLM", "steady", 4)],
        "speech": [Target("mmbatch", "transformers", "steady", 1.5)],
        "accuracy": [],
        "pages": [
            Target("mmbatch", "vLLM, compiled", "steady", 1.3),
            Target("mmbatch", "vLLM, eager", "steady", 1.3),
        ],
    }
    if name in own:
        return own[name]
    return [
        Target("mmbatch", "vLLM, compiled", "steady", 1.15),
        Target("mmbatch, int8", "vLLM, compiled", "steady", 1.5),
        Target("mmbatch", "vLLM, eager", "whole", 1.5),
        Target("mmbatch", "vLLM, eager", "mib", 1 / 0.6),
        *([Target("mmbatch", "transformers", "whole", earlier[name])] if name in earlier else []),
    ]


def contenders_of(
    name: str, folder: Path, scratch: Path, vllm: Path | None, with_transformers: bool
) -> dict[str, Contender]:
    """For `rerun`, this first fills both sides' caches from `questions`."""
    job = folder / f"{'questions' if name == 'scattered' else name}.yaml"

    def ours(*settings: str) -> Contender:
        return lambda own: run_mmbatch(job, own, *settings)

    def peer(*flags: object) -> Contender | None:
        return (lambda own: run_vllm(vllm, job, own, *flags)) if vllm else None

    chosen: dict[str, Contender | None]
    if name == "accuracy":
        precisions = ("float32", "auto", "int8")
        chosen = {f"mmbatch, {one}": ours("label=label", f"precision={one}") for one in precisions}
    elif name == "speech":
        chosen = {"mmbatch": ours(), "transformers": partial(run_transformers, job)}
    elif name == "pages":
        chosen = {"mmbatch": ours(), "vLLM, compiled": peer(), "vLLM, eager": peer("--eager")}
    elif name == "rerun":
        run_mmbatch(folder / "questions.yaml", scratch / "first")
        cached = ("--eager", "--disk-cache", scratch / "cache")
        if vllm:
            run_vllm(vllm, folder / "questions.yaml", scratch / "first", *cached)
        chosen = {
            "mmbatch": ours(f"store={scratch}/first/store"),
            "vLLM, disk cache": peer(*cached),
        }
    elif name == "scattered":
        tokens, rows = PHOTOS_CACHED * PHOTO_TOKENS, PHOTOS_CACHED * PHOTO_EMBEDDINGS
        capped = ("--kv-tokens", tokens, "--encoder-tokens", rows)
        chosen = {
            "mmbatch": ours(f"engine.kv_tokens={tokens}", f"store_size={_store_bytes(rows)}"),
            "vLLM": peer(*capped),
            "vLLM, pre-sorted": peer(*capped, "--presorted"),
        }
    else:
        plain = with_transformers and name != "video"
        chosen = {
            "mmbatch": ours(),
            "vLLM, compiled": peer(),
            "mmbatch, int8": ours("precision=int8"),
            "vLLM, eager": peer("--eager"),
            "transformers": partial(run_transformers, job) if plain else None,
        }
    return {label: contender for label, contender in chosen.items() if contender}


def _store_bytes(rows: int) -> int:
    return rows * 576 * choose_placement().dtype.itemsize  # SmolVLM2-256M's width
