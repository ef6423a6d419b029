"""The CPU stage. Items that the store can hold go as for the engine; other rows go whole."""

import time
from collections import Counter
from dataclasses import dataclass, field

import safetensors.torch

from mmbatch.models.errors import cause_of
from mmbatch.models.families.plain import PlainFamily
from mmbatch.models.inputs.layout import ItemKey, Prompt, check_fits
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.plain_chat import DecodedItem
from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Parcel, Prepared
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.stages.prepare import PrepareStage, item_cause


@dataclass
class PreparedRows(Prepared):
    inputs: dict[RequestHash, bytes] = field(default_factory=dict)  # of whole rows, as safetensors


class PlainPreparer(PrepareStage):
    family: PlainFamily

    def prepare(self, parcel: Parcel) -> Prepared:
        """The replica gives a parcel keys only if the model takes all its items' embeddings."""
        if parcel.keys or not any(request.media() for request in parcel.requests):
            return super().prepare(parcel)
        started = time.perf_counter()
        prepared = PreparedRows()
        decoded: dict[Item, DecodedItem | str] = {}  # or why it can't be
        uses: Counter[Item] = Counter()
        for request in parcel.requests:
            uses.update(request.distinct_items())
        for request in parcel.requests:
            items = request.distinct_items()
            is_full = sum(map(len, prepared.inputs.values())) > SHIPMENT_BYTES
            # An item comes without content while another parcel takes it to the store.
            if is_full or not all(item in parcel.contents for item in items):
                prepared.deferred.append(request.hash)
                continue
            failure = self._decode_items(request, parcel, decoded, prepared)
            failure = failure or self._add_row(request, decoded, prepared)
            if failure:
                prepared.failures[request.hash] = failure
            uses.subtract(items)
            for item in items:
                if not uses[item]:
                    decoded.pop(item, None)
        prepared.seconds = time.perf_counter() - started
        return prepared

    def _decode_items(
        self,
        request: Request,
        parcel: Parcel,
        decoded: dict[Item, DecodedItem | str],
        prepared: Prepared,
    ) -> Answer | None:
        for item, column in request.media():
            if item not in decoded:
                try:
                    media = self._decode(item, parcel.contents[item])
                    decoded[item] = DecodedItem(item.modality, media)
                    prepared.decoded.append(item)
                except Exception as error:  # a decoder may raise anything
                    decoded[item] = item_cause(item, error)
            outcome = decoded[item]
            if isinstance(outcome, str):
                return Answer.failed("decode", outcome, column)
        return None

    def _add_row(
        self, request: Request, decoded: dict[Item, DecodedItem | str], prepared: PreparedRows
    ) -> Answer | None:
        messages = []
        for message in request.messages:
            parts = [one if isinstance(one, str) else decoded[one.item] for one in message.parts]
            messages.append(Message(message.role, parts))
        try:
            inputs = self.family.whole_row(messages, self._template_options(request))
            token_ids = [self.family.generation.decoder_start_token_id or 0]
            if "input_ids" in inputs:
                token_ids = inputs["input_ids"][0].tolist()
            check_fits(len(token_ids), self._context_tokens)
        except Exception as error:  # a template or a processor may raise anything
            return Answer.failed("prompt", cause_of(error))
        # The row's inputs stand as one item, so a replica that lost them reports a miss.
        prompt = Prompt(token_ids, attended=(ItemKey(request.hash),))
        handoff = Handoff(prompt, request.seed, request.task, request.options)
        prepared.handoffs[request.hash] = handoff.to_bytes()
        own_copies = {name: tensor.contiguous().clone() for name, tensor in inputs.items()}
        prepared.inputs[request.hash] = safetensors.torch.save(own_copies)
        return None
