"""Loads a checkpoint as transformers' own model. No code from the checkpoint runs."""

import json
from typing import Any

import transformers

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.families.plain_types import plain_type
from mmbatch.models.hardware import Placement


def load_plain_model(checkpoint: Checkpoint, placement: Placement) -> Any:
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    auto_class = getattr(transformers, plain_type(config).auto_class)
    return checkpoint.load(auto_class, placement)
