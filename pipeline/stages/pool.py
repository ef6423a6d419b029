"""Stands in for the last stage in `mmbatch encode --embeddings`: one vector for each request."""

import time

import safetensors.torch
import torch
import torch.nn.functional as F

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.pipeline.protocol import Generated, Handoffs
from mmbatch.pipeline.request import Answer, packed_details
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.store.store import Store


class PoolStage:
    """The mean of all encoder rows of a request's items, scaled to length one."""

    def __init__(self, store: Store, width: int) -> None:
        """Features past `width` feed deeper layers, and are left out."""
        self._store = store
        self._width = width

    def reset(self, halvings: int) -> None:
        """It holds nothing between calls."""

    def generate(self, handoffs: Handoffs, *, drain: bool) -> Generated:
        started = time.perf_counter()
        result = Generated()
        for request, record in handoffs.items():
            keys = sorted(Handoff.from_bytes(record).prompt.item_keys)
            stored = list(filter(None, map(self._store.tensors, keys)))
            if len(stored) < len(keys):
                result.missed.append(request)
            else:
                result.answers[request] = self._pooled(stored)
        result.seconds = time.perf_counter() - started
        return result

    def _pooled(self, stored: list[bytes]) -> Answer:
        items = (safetensors.torch.load(tensors)[EMBEDDINGS] for tensors in stored)
        rows = torch.cat([item.flatten(0, -2)[:, : self._width] for item in items])
        if not len(rows):
            return Answer.failed("encode", "the recording is silent, so it has no embedding")
        mean = rows.float().mean(0)
        if not 0 < mean.norm() < torch.inf:  # finite rows may still overflow in their sum
            cause = "the embedding is zero or not finite; try a wider `precision`, such as float32"
            return Answer.failed("encode", cause)
        vector = F.normalize(mean, dim=0)
        return Answer(None, "stop", 0, 0, None, packed_details(embedding=vector.tolist()))
