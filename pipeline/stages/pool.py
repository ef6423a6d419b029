"""Stands in for the last stage in `mmbatch encode --embeddings`: one vector for each request."""

import time

import safetensors.torch
import torch
import torch.nn.functional as F

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.families.whisper.family import STEADY, is_stored_by_window
from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.protocol import Generated, Handoffs
from mmbatch.pipeline.request import Answer, packed_details
from mmbatch.pipeline.stages.embedding_cache import EmbeddingCache
from mmbatch.pipeline.stages.handoff import Handoff


class PoolStage:
    """The mean of all encoder rows of a request's items, scaled to length one."""

    def __init__(self, cache: EmbeddingCache, width: int) -> None:
        """Features past `width` feed deeper layers, and are left out."""
        self._cache = cache
        self._width = width

    def reset(self, halvings: int) -> None:
        """It holds nothing between calls."""

    def generate(self, handoffs: Handoffs, *, drain: bool) -> Generated:
        started = time.perf_counter()
        result = Generated()
        for request, record in handoffs.items():
            keys = sorted(Handoff.from_bytes(record).prompt.item_keys)
            items = list(map(self._rows, keys))
            found = [rows for rows in items if rows is not None]
            if len(found) < len(keys):
                result.missed.append(request)
            else:
                result.answers[request] = self._pooled(found)
        result.seconds = time.perf_counter() - started
        return result

    def _rows(self, key: ItemKey) -> torch.Tensor | None:
        """None on a late miss. A long recording gives each window's mean: all are equally long."""
        tensors = self._cache.embeddings(key)
        if tensors is None:
            return None
        if not is_stored_by_window(tensors):
            return tensors[EMBEDDINGS]
        means = []
        for number in range(len(tensors[STEADY])):
            stored = self._cache.store.window(key, number)
            if not stored:
                return None
            means.append(safetensors.torch.load(stored)[EMBEDDINGS].float().mean(0))
        return torch.stack(means)

    def _pooled(self, items: list[torch.Tensor]) -> Answer:
        rows = torch.cat([item.flatten(0, -2)[:, : self._width] for item in items])
        if not len(rows):
            return Answer.failed("encode", "the recording is silent, so it has no embedding")
        mean = rows.float().mean(0)
        if not 0 < mean.norm() < torch.inf:  # finite rows may still overflow in their sum
            cause = "the embedding is zero or not finite; try a wider `precision`, such as float32"
            return Answer.failed("encode", cause)
        vector = F.normalize(mean, dim=0)
        return Answer(None, "stop", 0, 0, None, packed_details(embedding=vector.tolist()))
