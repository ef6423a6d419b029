"""Which back end answers a job whose model runs here."""

import logging
import os

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.errors import JobError
from mmbatch.models.families import ENGINE_ONLY
from mmbatch.pipeline.protocol import BackendName, engine_refusal

logger = logging.getLogger("mmbatch")


def choose_backend(asked: str, checkpoint: Checkpoint) -> BackendName:
    """`asked` is the job's `backend`."""
    obstacle = checkpoint.engine_obstacle()
    if asked != "transformers" and obstacle is None:
        return "engine"
    if obstacle and asked == "engine":
        raise engine_refusal(obstacle)
    if checkpoint.family.name in ENGINE_ONLY:
        cure = f"The engine can't run it either: {obstacle}." if obstacle else "Remove `backend`."
        raise JobError(
            f"{checkpoint.family.name} does not run on transformers' `generate`, which "
            f"{ENGINE_ONLY[checkpoint.family.name]}. {cure}"
        )
    if obstacle and asked != "transformers":
        note_fallback(obstacle)
    return "transformers"


def uses_generic_family(checkpoint: Checkpoint) -> bool:
    """`MMBATCH_FAMILY=generic` sets a family's own code aside, to compare the two."""
    is_forced = os.environ.get("MMBATCH_FAMILY") == "generic"
    return checkpoint.family.is_generic or (is_forced and checkpoint.family.name not in ENGINE_ONLY)


def note_fallback(obstacle: str) -> None:
    logger.warning(
        "The engine can't run this model: %s. It runs on transformers' slower `generate`.",
        obstacle,
    )
