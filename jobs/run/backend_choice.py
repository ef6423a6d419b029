"""Which back end answers a job whose model runs here."""

import logging

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.errors import JobError
from mmbatch.pipeline.protocol import BackendName

logger = logging.getLogger("mmbatch")


def choose_backend(asked: str, checkpoint: Checkpoint) -> BackendName:
    """`asked` is the job's `backend`."""
    obstacle = checkpoint.engine_obstacle()
    if asked == "transformers":
        return "transformers"
    if obstacle is None:
        return "engine"
    if asked == "engine":
        raise JobError(f"The engine can't run this model: {obstacle}. Set `backend: transformers`.")
    logger.warning("This job runs on transformers' `generate`, which is slower: %s.", obstacle)
    return "transformers"
