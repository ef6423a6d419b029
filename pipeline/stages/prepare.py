"""The CPU stage: decodes and processes the missing items, and lays out the prompts."""

import time
from typing import Any, NamedTuple

from mmbatch.models.errors import cause_of
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.layout import ItemLayout, check_fits
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.media.content import check_unchanged
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Prepared, Setup, Shard
from mmbatch.pipeline.request import Answer, HashedItem, Item, Request
from mmbatch.pipeline.stages.handoff import Handoff

MOST_CHARACTERS_PER_TOKEN = 256


class _ItemFailed(NamedTuple):
    stage: str
    cause: str


class PrepareStage:
    def __init__(self, setup: Setup) -> None:
        self._limits = setup.limits
        self._family = setup.family()
        self._family.check()
        self._video = setup.video.with_defaults(*self._family.video_defaults())
        self._context_tokens = self._family.context_tokens

    def prepare(self, shard: Shard) -> Prepared:
        """Only items of rows that can be answered are shipped, and no more than a cap of bytes."""
        started, prepared = time.perf_counter(), Prepared(keys=shard.keys)
        done: dict[Item, Processed | _ItemFailed] = {}
        for request in shard.requests:
            held = sum(one.size for one in done.values() if isinstance(one, Processed))
            missing = [part.item for part in request.media() if part.item in shard.contents]
            if held > SHIPMENT_BYTES and any(item not in done for item in missing):
                prepared.deferred.append(request.hash)
                continue
            outcome = self._hand_off(request, shard, done)
            if isinstance(outcome, Answer):
                prepared.failures[request.hash] = outcome
                continue
            prepared.handoffs[request.hash] = outcome.to_bytes()
            prepared.shipped |= {i: p for i in missing if isinstance(p := done[i], Processed)}
        prepared.decoded = [item for item, one in done.items() if isinstance(one, Processed)]
        prepared.seconds = time.perf_counter() - started
        return prepared

    def ready(self) -> None:
        """Returns once the stage is built, which refuses a bad processor or template."""

    def close(self) -> None:
        """The decoder's process is kept for the next run."""

    def describe(self, prepared: Prepared) -> dict[Item, ItemLayout]:
        """For the sender, which must not be sent the pixels."""
        return {item: processed.layout for item, processed in prepared.shipped.items()}

    def _hand_off(
        self, request: Request, shard: Shard, done: dict[Item, Processed | _ItemFailed]
    ) -> Handoff | Answer:
        messages, least_tokens = [], 0
        try:
            for message in request.messages:
                parts: list[str | LaidOutItem] = []
                for part in message.parts:
                    if isinstance(part, HashedItem):
                        placed = self._item_part(part.item, shard, done)
                        if isinstance(placed, _ItemFailed):
                            return Answer.failed(placed.stage, placed.cause, part.column)
                        least_tokens += len(placed.layout.token_ids)
                        parts.append(placed)
                    else:
                        least_tokens += len(part) // MOST_CHARACTERS_PER_TOKEN
                        parts.append(part)
                    # A hopeless row stops here, before the rest is decoded or tokenised.
                    check_fits(least_tokens, self._context_tokens)
                messages.append(Message(message.role, parts))
            prompt = self._family.prompt(messages)
            check_fits(len(prompt.token_ids), self._context_tokens)
        except Exception as error:  # a chat template may raise anything
            return Answer.failed("prompt", cause_of(error))
        return Handoff(prompt, request.seed, request.task, request.options)

    def _item_part(
        self, item: Item, shard: Shard, done: dict[Item, Processed | _ItemFailed]
    ) -> LaidOutItem | _ItemFailed:
        if item in shard.layouts:
            return LaidOutItem(item.modality, shard.keys[item], shard.layouts[item])
        if item not in done:
            done[item] = self._process(item, shard)
        outcome = done[item]
        if isinstance(outcome, _ItemFailed):
            return outcome
        return LaidOutItem(item.modality, shard.keys[item], outcome.layout)

    def _process(self, item: Item, shard: Shard) -> Processed | _ItemFailed:
        stage, content = "decode", shard.contents[item]
        try:
            try:
                media = DECODER.decode(item.modality, content, self._video, self._limits)
            finally:
                check_unchanged(content, item.digest, self._limits)
            stage = "process"
            return self._process_decoded(item.modality, media)
        except Exception as error:  # a processor may raise anything
            return _ItemFailed(stage, cause_of(error))

    def _process_decoded(self, modality: str, media: Any) -> Processed:
        return self._family.process_any(modality, media)
