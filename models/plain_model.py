"""Loads a checkpoint as transformers' own model. No code from the checkpoint runs."""

import json
from typing import Any

import transformers

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.errors import JobError
from mmbatch.models.families.plain_types import plain_type
from mmbatch.models.hardware import Placement


def load_plain_model(checkpoint: Checkpoint, placement: Placement) -> Any:
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    auto_class = getattr(transformers, plain_type(config).auto_class)
    model, loading = auto_class.from_pretrained(
        checkpoint.folder,
        dtype=placement.dtype,
        trust_remote_code=False,
        use_safetensors=True,
        # A config.json may name kernels on the hub, which are remote code too.
        attn_implementation=None,
        experts_implementation=None,
        output_loading_info=True,
    )
    missing = sorted(loading["missing_keys"])
    if missing:  # transformers has filled them with random numbers
        raise JobError(
            f"The model lacks {len(missing)} of the weights of {type(model).__name__}, such as "
            f"{missing[0]}. Use a version of it in transformers' own format."
        )
    return model.to(placement.device)
