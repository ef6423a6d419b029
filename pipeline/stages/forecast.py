"""Works out what requests would cost, with the run's own layouts and scheduler but no weights."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from mmbatch.models.hardware import choose_placement
from mmbatch.models.inputs.layout import ItemKey, ItemLayout, Prompt
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.nn.layers.delta_net import recurrent_layers
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.engine.cache.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.engine import StepSizes
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.keys import Digest, hash_fields
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.protocol import Layouts, Parcel, Prepared, Setup
from mmbatch.pipeline.request import Answer, Item, Request, distinct_items
from mmbatch.pipeline.scratch import DistinctCounter
from mmbatch.pipeline.stages.expected_size import expected_size
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.stages.prepare import PrepareStage
from mmbatch.pipeline.store.store import Store

REMEMBERED_LAYOUTS = 4096

ContentOf = Callable[[Digest], Content]


class Measured(NamedTuple):
    request: Request
    outcome: Prompt | Answer  # an answer if it would fail
    passes: int = 1  # how often the prompt is computed


class _PreparedParcel(NamedTuple):
    prepared: Prepared
    layouts: Layouts  # of every item that could be read
    hits: set[Item]


class PrepareWithoutArrays(PrepareStage):
    """Every item is decoded, since only that shows a broken one. Images of one size lie alike."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._by_size: dict[tuple[int, int], Processed] = {}
        self.most_tokens: Counter[str] = Counter()  # of one item, by modality

    def note_cost(self, modality: str, layout: ItemLayout) -> None:
        self.most_tokens[modality] = max(self.most_tokens[modality], len(layout.token_ids))

    def _process(self, modality: str, media: Any) -> Processed:
        if modality == "image" and media.size in self._by_size:
            return self._by_size[media.size]
        processed = dataclasses.replace(super()._process(modality, media), arrays={})
        self.note_cost(modality, processed.layout)  # here, since its row may not fit
        if modality == "image" and len(self._by_size) < REMEMBERED_LAYOUTS:
            self._by_size[media.size] = processed
        return processed


class Forecast:
    def __init__(self, setup: Setup, prepare_stage: PrepareWithoutArrays | None = None) -> None:
        self._prepare_stage = prepare_stage or PrepareWithoutArrays(setup)
        self._family = self._prepare_stage.family
        self.placement = choose_placement("auto" if setup.remote else setup.device, setup.precision)
        self.counts: Counter[str] = Counter()
        self.most_item_tokens = self._prepare_stage.most_tokens
        self._settings = setup.engine
        self._answering = setup.answering
        self._check_tasks()
        self._keys = setup.item_keys(self.placement.arithmetic)
        self._recent: dict[Item, Processed] = {}
        self._arrived: list[Sequence] = []
        with ExitStack() as files:
            self._distinct = files.enter_context(closing(DistinctCounter()))
            self._store = None
            if (setup.store / "data.mdb").exists() and not setup.remote:
                self._store = files.enter_context(closing(Store(setup.store, setup.store_size)))
            self._files = files.pop_all()

    def measure(self, requests: list[Request], content_of: ContentOf) -> Iterator[Measured]:
        """Adds the requests' work to `counts`. They come in the request queue's order."""
        prepared, layouts, hits = self._prepare(requests, content_of)
        for item in hits:
            self._count_hit(prepared.keys[item])
        for request in requests:
            if request.hash in prepared.failures:
                yield Measured(request, prepared.failures[request.hash])
                continue
            items = request.distinct_items()
            prompt = Handoff.from_bytes(prepared.handoffs[request.hash]).prompt
            if items and not prepared.keys:  # the model encodes them anew for each row
                self.counts["media_to_encode"] += len(items)
                yield Measured(request, self._count_prefill(request, prompt, 1))
                continue
            passes = self._recent[items[0]].windows if prompt.attended else 1
            for item in items:
                if item not in hits:
                    self._count_encoding(item, prepared.keys[item])
            self._count_repeats(request, layouts)
            yield Measured(request, self._count_prefill(request, prompt, passes), passes)
        if self._arrived:
            self._schedule_arrived()

    def prompt_text(self, request: Request, content_of: ContentOf) -> str | None:
        """None if the request would fail. It adds to no count."""
        handoffs = self._prepare([request], content_of).prepared.handoffs
        if request.hash not in handoffs:
            return None
        return self._as_text(Handoff.from_bytes(handoffs[request.hash]).prompt)

    def close(self) -> None:
        self._files.close()

    def _check_tasks(self) -> None:
        _ = self._answerers

    @cached_property
    def _answerers(self) -> Answerers:
        return Answerers(self._family, self._answering)

    @cached_property
    def _scheduler(self) -> Scheduler:
        sizes = StepSizes.choose(self._settings, self.placement)
        kv_tokens = self._settings.kv_tokens or sizes.useful_kv_tokens(self._family.context_tokens)
        block_tokens = self._settings.block_tokens
        pool = BlockPool(math.ceil(kv_tokens / block_tokens))
        states = None
        if recurrent_layers(self._family.config.get_text_config()):
            states = StatePool(sizes.max_sequences, sizes.useful_snapshots())
        return Scheduler(pool, block_tokens, *sizes, frozenset(), states)

    def _prepare(self, requests: list[Request], content_of: ContentOf) -> _PreparedParcel:
        items = distinct_items(requests)
        keys = self._keys_of(items)
        stored = self._store.layouts(keys.values()) if self._store else {}
        if len(self._recent) > REMEMBERED_LAYOUTS:
            self._recent.clear()
        layouts = {}
        contents = {}
        for item in items:
            key = keys.get(item)
            if key and item in self._recent:
                layouts[item] = self._recent[item].layout
            elif key in stored and stored[key].runs:  # a recording's doesn't count its windows
                layouts[item] = stored[key]
                self._prepare_stage.note_cost(item.modality, stored[key])
            else:
                contents[item] = content_of(item.digest)
        prepared = self._prepare_stage.prepare(Parcel(requests, keys, layouts, contents))
        self._recent.update(prepared.shipped)
        hits = {item for item, key in keys.items() if key in stored}
        return _PreparedParcel(prepared, layouts | prepared.shipped_layouts(), hits)

    def _keys_of(self, items: list[Item]) -> dict[Item, ItemKey]:
        return {item: self._keys(item.modality, item.identity) for item in items}

    def _as_text(self, prompt: Prompt) -> str:
        """A token that repeats, as an embedding's does, stands once with its count."""
        decode = self._family.tokenizer.decode
        text = ""
        tokens: list[int] = []
        for token, repeats in groupby(prompt.token_ids):
            count = len(list(repeats))
            if count > 3 and prompt.item_keys:
                text += f"{decode([*tokens, token])}[x{count}]"
                tokens = []
            else:
                tokens += [token] * count
        return f"{text}{decode(tokens)}"

    def _count_hit(self, key: ItemKey) -> None:
        if self._store and self._distinct.add("hit", [key]):
            self.counts["store_hits"] += 1
            self.counts["store_bytes"] += self._store.sizes([key]).get(key, 0)

    def _count_encoding(self, item: Item, key: ItemKey) -> None:
        if self._distinct.add("new", [key]):
            self.counts["media_to_encode"] += 1
            processed = self._recent[item]
            self.counts["encoder_units"] += processed.units
            self.counts["store_bytes"] += expected_size(self._family, self.placement, processed)

    def _count_prefill(self, request: Request, prompt: Prompt, passes: int) -> Prompt | Answer:
        answerer = self._answerers(request.task, "")
        tree = answerer.rules.choices
        branches = len(tree.branches) if tree else 1
        if prompt.attended or not self._settings.prefix_cache:
            self.counts["prefill_tokens"] += len(prompt.token_ids) * passes * branches
            return prompt
        chain = BlockChain(prompt, BlockKey(prompt.adapter.encode()), self._settings.block_tokens)
        sequence = Sequence(b"", prompt, chain, max_tokens=1)
        if not self._scheduler.has_room_for(sequence):
            sequence.finish_reason = "no room"
            return answerer.answer(sequence)
        self._arrived.append(sequence)
        self.counts["prefill_tokens"] += branches - 1  # each needs the last token's logits
        return prompt

    def _schedule_arrived(self) -> None:
        """A parcel's rows wait together, as in a run, so the scheduler sees where they part."""
        self._scheduler.waiting += self._arrived
        self._arrived = []
        while len(self._scheduler):
            step = self._scheduler.schedule()
            self.counts["prefill_tokens"] += step.prefill_tokens
            self._scheduler.complete(step, [0 for chunk in step.chunks if chunk.needs_logits])

    def _count_repeats(self, request: Request, layouts: Layouts) -> None:
        """Tokens of items that are computed again only because the text before them differs."""
        prefix = b""
        media_prefix = b""
        for message in request.messages:
            for part in message.parts:
                if isinstance(part, str):
                    prefix = hash_fields(prefix, part)
                    continue
                prefix = hash_fields(prefix, part.item.identity)
                media_prefix = hash_fields(media_prefix, part.item.identity)
                is_new = self._distinct.add("after text", [prefix])
                is_new_media = self._distinct.add("after media", [media_prefix])
                if is_new and not is_new_media:
                    self.counts["repeated_media_tokens"] += len(layouts[part.item].token_ids)
