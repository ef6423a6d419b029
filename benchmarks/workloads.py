"""Who runs each workload, and how."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import (
    Timing,
    run_faster_whisper,
    run_mmbatch,
    run_transformers,
    run_vllm,
)
from benchmarks.judging.targets import ENCODER_BOUND, VLLM
from mmbatch.models.hardware import choose_placement

LINE_UPS = dict.fromkeys(ENCODER_BOUND, ("mmbatch", "vllm-compiled", "int8-full", "vllm-eager")) | {
    "rerun": ("mmbatch", *VLLM),
    "scattered": ("mmbatch", "vllm-compiled", "vllm-presorted"),
    "speech": ("mmbatch", "transformers"),
    "long_speech": ("int8-full", "faster-whisper", "mmbatch"),
    "accuracy": ("float32", "mmbatch", "int8", "int8-full"),
    "pages": ("mmbatch", *VLLM),
}
"""Each workload's contenders, unless others are asked for."""

PRECISIONS = {"mmbatch": "auto", "float32": "float32", "int8": "int8", "int8-full": "int8-full"}
VLLM_MODES = {"vllm-compiled": (), "vllm-eager": ("--eager",), "vllm-presorted": ("--presorted",)}
CONTENDERS = (*PRECISIONS, *VLLM_MODES, "transformers", "faster-whisper")
WITH_TRANSFORMERS = ("unique", "questions", "speech", "demo")
# One photo of `questions`: its embeddings, and the KV of its longest row.
PHOTO_EMBEDDINGS, PHOTO_TOKENS = 320, 520
PHOTOS_CACHED = 4

Contender = Callable[[Path], Timing]
"""Takes an empty folder."""


class Peers(NamedTuple):
    """The Python of each peer's environment, and a converted model for faster-whisper."""

    vllm: Path | None
    faster_whisper: Path | None
    faster_whisper_model: Path | None


def job_file_of(name: str, folder: Path) -> Path:
    return folder / f"{'questions' if name == 'scattered' else name}.yaml"


def line_up(name: str) -> list[str]:
    labels = list(LINE_UPS.get(name, LINE_UPS["unique"]))
    if "float32" in labels and choose_placement().precision == "float32":
        labels.remove("mmbatch")  # it would be the same run again
    return labels


def contender(name: str, label: str, folder: Path, scratch: Path, peers: Peers) -> Contender | None:
    """None if it can't run this workload here. For `rerun`, this first fills its cache."""
    job = job_file_of(name, folder)
    if label in PRECISIONS:
        return _mmbatch(name, PRECISIONS[label], job, scratch)
    if label == "transformers" and name in WITH_TRANSFORMERS:
        return partial(run_transformers, job)
    is_speech = name in ("speech", "long_speech")
    if label == "faster-whisper" and is_speech and peers.faster_whisper:
        return partial(run_faster_whisper, peers.faster_whisper, peers.faster_whisper_model, job)
    if label in VLLM_MODES and not is_speech and name != "accuracy" and peers.vllm:
        return _vllm(name, VLLM_MODES[label], job, scratch, peers.vllm)
    return None


def _mmbatch(name: str, precision: str, job: Path, scratch: Path) -> Contender:
    settings = [f"precision={precision}"]
    if name == "accuracy":
        settings.append("label=label")
    elif name == "rerun":
        run_mmbatch(job.with_stem("questions"), scratch / precision, *settings)
        settings.append(f"store={scratch / precision / 'store'}")
    elif name == "scattered":
        settings.append(f"engine.kv_tokens={PHOTOS_CACHED * PHOTO_TOKENS}")
        settings.append(f"store_size={_store_bytes(PHOTOS_CACHED * PHOTO_EMBEDDINGS)}")
    return lambda own: run_mmbatch(job, own, *settings)


def _vllm(name: str, mode: tuple[str, ...], job: Path, scratch: Path, python: Path) -> Contender:
    flags: list[object] = [*mode]
    if name == "rerun":
        cache = scratch / "vllm-cache"
        if not cache.exists():  # its modes share the embeddings
            first = job.with_stem("questions")
            run_vllm(python, first, scratch / "vllm", "--eager", "--disk-cache", cache)
        flags += ["--disk-cache", cache]
    elif name == "scattered":
        flags += ["--kv-tokens", PHOTOS_CACHED * PHOTO_TOKENS]
        flags += ["--encoder-tokens", PHOTOS_CACHED * PHOTO_EMBEDDINGS]
    return lambda own: run_vllm(python, job, own, *flags)


def _store_bytes(rows: int) -> int:
    return rows * 576 * choose_placement().dtype.itemsize  # SmolVLM2-256M's width
