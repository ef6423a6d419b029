"""Remembers whether the generic family serves a checkpoint. Finding out takes a load of it."""

import json
import os
from contextlib import suppress
from pathlib import Path

import torch

from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.native.build import wants_portable
from mmbatch.pipeline.keys import Digest, hash_fields
from mmbatch.pipeline.protocol import Setup

VERDICTS_VERSION = 1
"""Raise this when the generic family, its check, or the form of a file changes."""

TEXT = "text"
Verdicts = dict[str, str | None]
"""For `TEXT` and for modalities: why the check failed, or None if it passed."""


class VerdictFile:
    """One for each model, adapter, precision, device, media settings and libraries' versions."""

    def __init__(self, setup: Setup, placement: Placement) -> None:
        hardware = torch.backends.cpu.get_cpu_capability()
        if placement.device.type == "cuda":
            hardware = torch.cuda.get_device_name(placement.device)
        recipe = setup.item_keys(placement.arithmetic)("image", Digest(b""))
        key = hash_fields(setup.fingerprint, recipe, hardware, str(wants_portable()))
        self._path: Path = cache_folder() / f"verdicts-{VERDICTS_VERSION}" / f"{key.hex()}.json"

    def read(self) -> Verdicts:
        """Empty if the file is missing or damaged."""
        with suppress(OSError, ValueError, AttributeError):
            record = json.loads(self._path.read_bytes())
            return {name: one for name, one in record.items() if isinstance(one, str | None)}
        return {}

    def add(self, verdicts: Verdicts) -> None:
        with suppress(OSError):  # a cache that can't be written only costs time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self._path.with_suffix(f".{os.getpid()}")
            unfinished.write_text(json.dumps(self.read() | verdicts))
            unfinished.replace(self._path)
