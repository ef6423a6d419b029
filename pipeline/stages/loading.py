"""Loads a model's parts. `mmbatch.map` has them kept, so that its next call need not."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from mmbatch.models.hardware import Placement, return_freed_memory
from mmbatch.pipeline.keys import canonical
from mmbatch.pipeline.protocol import Setup

Part = TypeVar("Part")

_kept: dict[str, dict[str, Any]] = {}  # the parts of at most one model


class Loader:
    def __init__(self, setup: Setup, placement: Placement) -> None:
        """A kept model that this run can't use is let go, to make room."""
        how = [setup.backend, setup.generic, setup.processor, setup.image.max_pixels, placement]
        key = canonical([setup.fingerprint, setup.checkpoint.folder, *how])
        if _kept and not (setup.keeps_model and key in _kept):
            _kept.clear()
            gc.collect()
            return_freed_memory()
        self._parts = _kept.setdefault(key, {}) if setup.keeps_model else {}

    def load(self, name: str, load: Callable[[], Part]) -> Part:
        if name not in self._parts:
            self._parts[name] = load()
        part: Part = self._parts[name]
        return part
