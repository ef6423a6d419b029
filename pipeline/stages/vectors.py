"""The last stage for SigLIP and CLIP: a request's vector, or its scores against the choices'."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.families.dual_encoders import PERCEPTUAL_HASH, DualEncoder
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import ItemKey
from mmbatch.models.nn.towers import TextTower
from mmbatch.pipeline.protocol import Generated, Handoffs
from mmbatch.pipeline.request import Answer, RequestHash, packed_details
from mmbatch.pipeline.stages.handoff import Handoff

TEXTS_AT_ONCE = 32
NOT_FINITE = Answer.failed("encode", "the vector is not finite; try a wider `precision`")


class VectorStage:
    """Several pictures, such as a clip's frames, give the mean of their vectors."""

    def __init__(
        self,
        family: DualEncoder,
        placement: Placement,
        embeddings_of: Callable[[ItemKey], Embeddings | None],
        choices: Sequence[list[str]],
    ) -> None:
        """`choices` has each task's. Without any, the vectors themselves are the answers."""
        self._family = family
        self._placement = placement
        self._embeddings_of = embeddings_of
        self._choices = choices
        self._logits: dict[tuple[str, ...], Tensor] = {}  # what a vector is multiplied by
        for own in dict.fromkeys(map(tuple, choices)):
            vectors = self._text_vectors([token_ids_of_choice(family, one) for one in own])
            self._logits[own] = family.logit_scale(placement) * vectors

    def reset(self, halvings: int) -> None:
        """It holds nothing between calls."""

    def generate(self, handoffs: Handoffs, *, drain: bool) -> Generated:
        started = time.perf_counter()
        result = Generated()
        texts: dict[RequestHash, list[int]] = {}
        for request, record in handoffs.items():
            handoff = Handoff.from_bytes(record)
            items = [self._embeddings_of(item.key) for item in handoff.prompt.items]
            found = [embeddings for embeddings in items if embeddings]
            if len(found) < len(items):
                result.missed.append(request)
            elif items:
                result.answers[request] = self._of_items(found, handoff.task)
            elif self._choices:
                result.answers[request] = Answer.failed("prompt", "the row has no image")
            else:
                texts[request] = handoff.prompt.token_ids
        vectors = self._text_vectors(list(texts.values())) if texts else ()
        for request, vector in zip(texts, vectors, strict=True):
            result.prefill_tokens += len(texts[request])
            details = packed_details(embedding=vector.tolist())
            answer = Answer(None, "stop", len(texts[request]), 0, None, details)
            result.answers[request] = answer if vector.isfinite().all() else NOT_FINITE
        result.seconds = time.perf_counter() - started
        return result

    @cached_property
    def _text_tower(self) -> TextTower:
        return self._family.text_tower(self._family.weights(self._placement))

    @torch.inference_mode()
    def _text_vectors(self, texts: list[list[int]]) -> Tensor:
        starts = range(0, len(texts), TEXTS_AT_ONCE)
        vectors = [self._text_tower(texts[start : start + TEXTS_AT_ONCE]) for start in starts]
        return F.normalize(torch.cat(vectors).float(), dim=1).cpu()

    def _of_items(self, items: list[Embeddings], task: int) -> Answer:
        vector = F.normalize(torch.cat([item[EMBEDDINGS].cpu() for item in items]).mean(0), dim=0)
        if not self._choices:
            bits = bytes(items[0][PERCEPTUAL_HASH].tolist()).hex() if len(items) == 1 else None
            details = packed_details(embedding=vector.tolist(), perceptual_hash=bits)
            return Answer(None, "stop", 0, 0, None, details)
        choices = self._choices[task]
        scores = (self._logits[tuple(choices)] @ vector).double().softmax(0)
        if not scores.isfinite().all():
            return NOT_FINITE
        best = choices[int(scores.argmax())]
        return Answer(best, "stop", 0, 0, None, packed_details(scores=scores.tolist()))


def token_ids_of_choice(family: DualEncoder, choice: str) -> list[int]:
    try:
        return family.token_ids_of(choice)
    except RowError as error:
        raise JobError(f"The choice {choice!r:.60} is too long: {error}.") from None
