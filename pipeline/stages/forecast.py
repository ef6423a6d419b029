"""Works out what requests would cost, with the run's own layouts and scheduler but no weights."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import groupby
from typing import Any, NamedTuple

from mmbatch.models.hardware import choose_placement
from mmbatch.models.inputs.layout import ItemLayout, Prompt
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.engine.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.block_pool import BlockPool
from mmbatch.pipeline.engine.engine import StepSizes, block_tokens
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.keys import Digest, ItemKeys, hash_fields
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.protocol import Setup, Shard
from mmbatch.pipeline.request import Answer, Item, Request
from mmbatch.pipeline.scratch import DistinctCounter
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.stages.prepare import PrepareStage
from mmbatch.pipeline.store.store import Store

REMEMBERED_LAYOUTS = 4096


class Measured(NamedTuple):
    request: Request
    outcome: Prompt | Answer  # an answer if it would fail
    passes: int = 1  # how often the prompt is computed


class _Measurer(PrepareStage):
    """Every item is decoded, since only that shows a broken one. Images of one size lie alike."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.family = self._family
        self._by_size: dict[tuple[int, int], Processed] = {}

    def _process_decoded(self, modality: str, media: Any) -> Processed:
        if modality == "image" and media.size in self._by_size:
            return self._by_size[media.size]
        processed = dataclasses.replace(super()._process_decoded(modality, media), arrays={})
        if modality == "image" and len(self._by_size) < REMEMBERED_LAYOUTS:
            self._by_size[media.size] = processed
        return processed


class Forecast:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._measurer = setup, _Measurer(setup)
        family = self._measurer.family
        self.placement = choose_placement("auto" if setup.remote else setup.device, setup.precision)
        self.answerers = Answerers(family, setup.answering)
        self.counts: Counter[str] = Counter()
        self._keys = ItemKeys(
            setup.fingerprint, self.placement.arithmetic, setup.processor, setup.video
        )
        self._recent: dict[Item, Processed] = {}
        sizes = StepSizes.choose(setup.engine, self.placement)
        kv_tokens = setup.engine.kv_tokens or sizes.useful_kv_tokens(family.context_tokens)
        self._block_tokens = block_tokens(setup.engine, self.placement)
        pool = BlockPool(math.ceil(kv_tokens / self._block_tokens))
        self._scheduler = Scheduler(pool, self._block_tokens, *sizes, frozenset())
        with ExitStack() as files:
            self._distinct = files.enter_context(closing(DistinctCounter()))
            self._store = None
            if (setup.store / "data.mdb").exists() and not setup.remote:
                self._store = files.enter_context(closing(Store(setup.store, setup.store_size)))
            self.close = files.pop_all().close

    def measure(
        self, requests: list[Request], content: Callable[[Digest], Content], counted: bool = True
    ) -> Iterator[Measured]:
        """The requests come in the plan's order. Unless `counted`, they add to no count."""
        keys = {part.item: self._keys(*part.item) for one in requests for part in one.media()}
        stored = self._store.layouts(keys.values()) if self._store else {}
        hits = {item: stored[key] for item, key in keys.items() if key in stored}
        if len(self._recent) > REMEMBERED_LAYOUTS:
            self._recent.clear()
        # A recording's descriptor doesn't say how many windows it has.
        layouts = {item: layout for item, layout in hits.items() if layout.runs}
        layouts |= {item: self._recent[item].layout for item in keys if item in self._recent}
        contents = {item: content(item.digest) for item in keys if item not in layouts}
        prepared = self._measurer.prepare(Shard(requests, keys, layouts, contents))
        self._recent |= prepared.shipped
        layouts |= {item: processed.layout for item, processed in prepared.shipped.items()}
        if counted:
            self.counts["store_hits"] += self._distinct.add("hit", (keys[item] for item in hits))
        for request in requests:
            if failure := prepared.failures.get(request.hash):
                yield Measured(request, failure)
                continue
            prompt, passes = Handoff.from_bytes(prepared.handoffs[request.hash]).prompt, 1
            if prompt.attended:
                passes = self._recent[next(request.media()).item].windows
            if not counted:
                yield Measured(request, prompt, passes)
                continue
            for item in {part.item for part in request.media()} - hits.keys():
                if self._distinct.add("new", [keys[item]]):
                    self.counts.update(media_to_encode=1, encoder_units=self._recent[item].units)
            self._count_repeats(request, layouts)
            yield Measured(request, self._count_prefill(request, prompt, passes), passes)

    def shown(self, prompt: Prompt) -> str:
        """As text. A token that repeats, as an embedding's does, stands once with its count."""
        decode, text, tokens = self._measurer.family.tokenizer.decode, "", list[int]()
        for token, repeats in groupby(prompt.token_ids):
            if (count := len(list(repeats))) > 3 and prompt.items:
                text, tokens = f"{text}{decode([*tokens, token])}[x{count}]", []
            else:
                tokens += [token] * count
        return f"{text}{decode(tokens)}"

    def _count_prefill(self, request: Request, prompt: Prompt, passes: int) -> Prompt | Answer:
        length, tree = len(prompt.token_ids), self.answerers(request.task, "").rules.choices
        branches = len(tree.branches) if tree else 1
        if prompt.attended or not self._setup.engine.prefix_cache:
            self.counts["prefill_tokens"] += length * passes * branches
            return prompt
        chain = BlockChain(prompt, BlockKey(prompt.adapter.encode()), self._block_tokens)
        self._scheduler.waiting.append(sequence := Sequence(b"", prompt, chain, 1))
        while len(self._scheduler):
            step = self._scheduler.schedule()
            self.counts["prefill_tokens"] += step.prefill_tokens
            self._scheduler.complete(step, [0 for chunk in step.chunks if chunk.needs_logits])
        if sequence.finish_reason == "no room":
            return self.answerers(request.task, "").answer(sequence)
        self.counts["prefill_tokens"] += branches - 1  # each needs the last token's logits
        return prompt

    def _count_repeats(self, request: Request, layouts: dict[Item, ItemLayout]) -> None:
        """Tokens of items that are computed again only because the text before them differs."""
        everything = media_alone = b""
        for part in (part for message in request.messages for part in message.parts):
            if isinstance(part, str):
                everything = hash_fields(everything, part)
                continue
            everything = hash_fields(everything, part.item.digest)
            media_alone = hash_fields(media_alone, part.item.digest)
            add = self._distinct.add
            if add("after text", [everything]) > add("after media", [media_alone]):
                self.counts["repeated_media_tokens"] += len(layouts[part.item].token_ids)
