"""Which back end answers a job whose model runs here."""

import logging

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.errors import JobError
from mmbatch.pipeline.protocol import BackendName

ENGINE_ONLY = {
    "Whisper": "lacks the engine's windows for long recordings, and its check for silence",
    "Phi-4-multimodal": "would not switch between its LoRAs for vision and speech",
}
logger = logging.getLogger("mmbatch")


def choose_backend(asked: str, checkpoint: Checkpoint) -> BackendName:
    """`asked` is the job's `backend`."""
    obstacle = checkpoint.engine_obstacle()
    if asked != "transformers" and obstacle is None:
        return "engine"
    if asked == "engine":
        raise JobError(f"The engine can't run this model: {obstacle}. Set `backend: transformers`.")
    if checkpoint.family.name in ENGINE_ONLY:
        cure = f"The engine can't run it either: {obstacle}." if obstacle else "Remove `backend`."
        raise JobError(
            f"{checkpoint.family.name} does not run on transformers' `generate`, which "
            f"{ENGINE_ONLY[checkpoint.family.name]}. {cure}"
        )
    if asked != "transformers":
        logger.warning("This job runs on transformers' `generate`, which is slower: %s.", obstacle)
    return "transformers"
