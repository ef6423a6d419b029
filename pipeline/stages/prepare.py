"""The CPU stage: decodes and processes the missing items, and lays out the prompts."""

import gc
import time
from typing import Any, NamedTuple

from mmbatch.models.errors import cause_of
from mmbatch.models.hardware import trim_heap
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.layout import check_fits
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.answers.line_settings import template_options
from mmbatch.pipeline.media.content import Content, check_unchanged
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Parcel, Prepared, Setup
from mmbatch.pipeline.request import Answer, Item, Request
from mmbatch.pipeline.stages.handoff import Handoff


class _ItemFailure(NamedTuple):
    stage: str
    cause: str


class _ParcelWork:
    """What has become of a parcel's items so far."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel
        self.processed: dict[Item, Processed] = {}
        self.failures: dict[Item, _ItemFailure] = {}
        self.processed_bytes = 0

    def needs_decoding(self, item: Item) -> bool:
        is_tried = item in self.processed or item in self.failures
        return item in self.parcel.contents and not is_tried

    def laid_out(self, item: Item) -> LaidOutItem:
        layout = self.parcel.layouts.get(item) or self.processed[item].layout
        return LaidOutItem(item.modality, self.parcel.keys[item], layout)


class PrepareStage:
    def __init__(self, setup: Setup) -> None:
        self.family = setup.family()
        self.family.check()
        for task in setup.answering:
            if task.chat_template_kwargs:
                self.family.check_template_variables(task.chat_template_kwargs)
        self._setup = setup
        self._context_tokens = self.family.context_tokens
        self._is_local = setup.remote is None
        self._takes_media = False

    def expect_media(self) -> None:
        """Loads the processor, which a run on a warm store does without."""
        if self._takes_media:
            return
        DECODER.start()  # it comes up during the imports
        was_collecting = gc.isenabled()
        gc.disable()  # they make millions of lasting objects, which it would scan again and again
        try:
            _ = self.family.processor
        finally:
            if was_collecting:
                gc.enable()
        self._takes_media = True

    def prepare(self, parcel: Parcel) -> Prepared:
        """Only items of rows that can be answered are shipped, and no more than a cap of bytes."""
        if parcel.contents:
            self.expect_media()  # before the clock starts, since a parcel's seconds set the pace
        started = time.perf_counter()
        prepared = Prepared(keys=parcel.keys)
        work = _ParcelWork(parcel)
        for request in parcel.requests:
            items = request.distinct_items()
            if work.processed_bytes > SHIPMENT_BYTES and any(map(work.needs_decoding, items)):
                prepared.deferred.append(request.hash)
                continue
            outcome = self._hand_off(request, work)
            if isinstance(outcome, Answer):
                prepared.failures[request.hash] = outcome
                continue
            prepared.handoffs[request.hash] = outcome.to_bytes()
            for item in items:
                if item in work.processed:
                    prepared.shipped[item] = work.processed[item]
        prepared.decoded = list(work.processed)
        if prepared.decoded:
            trim_heap()
        prepared.seconds = time.perf_counter() - started
        return prepared

    def close(self) -> None:
        """The decoder's process is kept for the next run."""

    def _hand_off(self, request: Request, work: _ParcelWork) -> Handoff | Answer:
        messages = []
        least_tokens = 0
        try:
            for message in request.messages:
                parts: list[str | LaidOutItem] = []
                for part in message.parts:
                    if isinstance(part, str):
                        parts.append(part)
                    else:
                        if work.needs_decoding(part.item):
                            self._decode_and_process(part.item, work)
                        if part.item in work.failures:
                            failure = work.failures[part.item]
                            return Answer.failed(failure.stage, failure.cause, part.column)
                        laid_out = work.laid_out(part.item)
                        least_tokens += len(laid_out.layout.token_ids)
                        parts.append(laid_out)
                    # A hopeless row stops here, before the rest is decoded or tokenised.
                    check_fits(least_tokens, self._context_tokens)
                messages.append(Message(message.role, parts))
            prompt = self.family.prompt(messages, self._template_options(request))
            check_fits(len(prompt.token_ids), self._context_tokens)
        except Exception as error:  # a chat template may raise anything
            return Answer.failed("prompt", cause_of(error))
        return Handoff(prompt, request.seed, request.task, request.options)

    def _template_options(self, request: Request) -> dict[str, Any]:
        return template_options(request.options, self._setup.answering[request.task])

    def _decode_and_process(self, item: Item, work: _ParcelWork) -> None:
        stage = "decode"
        try:
            media = self._decode(item, work.parcel.contents[item])
            stage = "process"
            processed = self._process(item.modality, media)
            if item.view and item.view.start:
                processed = processed.starting_at(item.view.start)
            work.processed[item] = processed
            work.processed_bytes += work.processed[item].size
        except Exception as error:  # a processor may raise anything
            work.failures[item] = _ItemFailure(stage, item_cause(item, error))

    def _decode(self, item: Item, content: Content) -> Any:
        decoding = self._setup.decoding(self.family, item)
        try:
            return DECODER.decode(item.modality, content, decoding)
        finally:
            check_unchanged(content, item.digest, decoding.limits)

    def _process(self, modality: str, media: Any) -> Processed:
        processed = self.family.process_any(modality, media)
        if self._is_local:
            processed.keep_on_host()
        return processed


def item_cause(item: Item, error: Exception) -> str:
    if item.view and item.view.page:
        return f"page {item.view.page + 1}: {cause_of(error)}"
    return cause_of(error)
