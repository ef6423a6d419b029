"""What requests would cost on transformers' `generate`, which shares no prefix between rows."""

import functools

from mmbatch.models.inputs.layout import ItemKey, Prompt
from mmbatch.pipeline.plain.embed import lays_out_alike
from mmbatch.pipeline.plain.prepare import PlainPreparer
from mmbatch.pipeline.plain.proofs import Proofs, plain_keys
from mmbatch.pipeline.protocol import Parcel, Prepared, Setup
from mmbatch.pipeline.request import Answer, Item, Request
from mmbatch.pipeline.stages.forecast import Forecast, PrepareWithoutArrays


class _PreparerWithoutArrays(PlainPreparer, PrepareWithoutArrays):
    def prepare(self, parcel: Parcel) -> Prepared:
        """Nothing is shipped, so what would be deferred is prepared at once."""
        whole = Prepared(keys=parcel.keys)
        requests = parcel.requests
        while requests:
            part = super().prepare(Parcel(requests, parcel.keys, parcel.layouts, parcel.contents))
            whole.handoffs |= part.handoffs
            whole.failures |= part.failures
            whole.shipped |= part.shipped
            requests = [request for request in requests if request.hash in part.deferred]
        return whole


class PlainForecast(Forecast):
    """Until a run has proved it, the model is taken to use embeddings wherever layouts fit."""

    def __init__(self, setup: Setup) -> None:
        self._preparer = _PreparerWithoutArrays(setup)
        super().__init__(setup, self._preparer)
        self._keys = plain_keys(setup, self.placement)
        self._takes_embeddings = functools.cache(self._would_take_embeddings)

    def _keys_of(self, items: list[Item]) -> dict[Item, ItemKey]:
        if all(self._takes_embeddings(item.modality) for item in items):
            return super()._keys_of(items)
        return {}

    def _would_take_embeddings(self, modality: str) -> bool:
        proved = Proofs(self._store, self._keys).outcome(modality) if self._store else None
        if proved is not None:
            return proved
        family = self._preparer.family
        return not family.config.is_encoder_decoder and lays_out_alike(family, modality)

    def _count_prefill(self, request: Request, prompt: Prompt, passes: int) -> Prompt | Answer:
        self.counts["prefill_tokens"] += len(prompt.token_ids)
        return prompt
