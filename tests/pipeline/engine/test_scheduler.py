"""Seeded property tests. A list stands in for the KV cache: each slot holds the prefix it saw."""

import random
from collections import Counter

import pytest

from mmbatch.models.inputs.layout import PlacedItem, Prompt, Run
from mmbatch.models.kernels.recurrent.groups import in_groups
from mmbatch.models.kernels.recurrent.states import START_SLOT
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import NO_TOKEN, Sequence

END, MEDIA = 0, 9


class Simulation:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.block_tokens, self.budget = rng.choice([1, 2, 4, 16]), rng.choice([1, 3, 16, 500])
        self.pool = BlockPool(rng.choice([24, 48, 400]) // self.block_tokens)
        most = rng.choice([1, 4, 64])
        states = StatePool(most, rng.choice([1, 3, 32])) if seed % 3 == 1 else None
        self.scheduler = Scheduler(
            self.pool, self.block_tokens, self.budget, most, frozenset([END]), states
        )
        self.states = {START_SLOT: ([], [])}
        self.has_spans = seed % 3 == 0
        self.slots = [None] * (self.pool.size * self.block_tokens)

    def new_sequence(self):
        rng, tokens, items = self.rng, [], []
        for _ in range(rng.randint(1, 5)):
            if rng.random() < 0.3:
                items.append(PlacedItem(rng.choice([b"a", b"b"]) * 32, (Run(len(tokens), 5),)))
                tokens += [MEDIA] * 5
            else:
                tokens += rng.choice([[1], [1, 2], [1, 2, 3, 4, 5, 6, 7]])
        prompt = Prompt(tokens, tuple(items))
        chain = BlockChain(prompt, b"root", self.block_tokens) if rng.random() < 0.9 else None
        spans = [range(item.runs[0].start, item.runs[0].stop) for item in items]
        spans = tuple(spans) if self.has_spans else ()
        return Sequence(b"", prompt, chain, rng.randint(1, 12), spans=spans)

    def slot(self, sequence, index):
        block, offset = divmod(index, self.block_tokens)
        return sequence.blocks[block] * self.block_tokens + offset

    @staticmethod
    def prefix(sequence, index):
        keys = [item.key for item in sequence.prompt.items if item.runs[0].start <= index]
        return sequence.tokens(0, index + 1), keys

    def step(self):
        step = self.scheduler.schedule()
        budget = self.budget + 4 * self.has_spans
        assert sum(chunk.stop - chunk.start for chunk in step.chunks) <= budget
        for chunk in step.chunks:
            for span in chunk.sequence.spans:
                assert not {chunk.start, chunk.stop} & set(span[1:])
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        self.check_conservation(step.borrowed)
        for chunk in step.chunks:
            for index in range(chunk.start, chunk.stop):
                self.slots[self.slot(chunk.sequence, index)] = self.prefix(chunk.sequence, index)
        for target, value in [(to, self.slots[source]) for to, source in step.copies.items()]:
            self.slots[target] = value
        # A block that was evicted or overwritten while in use would show here.
        for sequence in self.scheduler.running:
            for index in range(sequence.computed):
                assert self.slots[self.slot(sequence, index)] == self.prefix(sequence, index)
        if self.scheduler.states:
            self.advance_states(step)
        tokens = [self.rng.randint(0, 8) for chunk in step.chunks if chunk.needs_logits]
        ended = self.scheduler.complete(step, tokens)
        self.check_conservation([])
        return ended

    def advance_states(self, step):
        """Group by group, as the layers do. Each segment must find the prefix before it."""
        owners = {}
        for chunk in step.chunks:
            covered = [at for one in chunk.segments for at in range(one.start, one.stop)]
            assert covered == list(range(chunk.start, chunk.stop))
            owners |= {id(segment): chunk.sequence for segment in chunk.segments}
        for group in in_groups([segment for chunk in step.chunks for segment in chunk.segments]):
            assert len({segment.target for segment in group}) == len(group)
            for segment in self.rng.sample(group, len(group)):
                sequence = owners[id(segment)]
                assert self.states[segment.source] == self.prefix(sequence, segment.start - 1)
                assert START_SLOT < segment.target < self.scheduler.states.size
                self.states[segment.target] = self.prefix(sequence, segment.stop - 1)

    def check_conservation(self, borrowed):
        held = Counter(block for running in self.scheduler.running for block in running.blocks)
        held.update(borrowed)
        assert self.pool.holders == [held[block] for block in range(self.pool.size)]
        assert self.pool.available + len(held) == self.pool.size


@pytest.mark.parametrize("seed", range(180))
def test_blocks_are_conserved_kv_and_states_are_right_and_every_request_ends(seed):
    simulation = Simulation(seed)
    sequences = [simulation.new_sequence() for _ in range(30)]
    arriving, ended = list(sequences), []
    for _ in range(20_000):
        for _ in range(min(len(arriving), simulation.rng.choice([0, 0, 1, 8]))):
            simulation.scheduler.waiting.append(arriving.pop())
        ended += simulation.step()
        if not arriving and not len(simulation.scheduler):
            break
    assert Counter(ended) == Counter(sequences)
    assert simulation.pool.available == simulation.pool.size
    for sequence in sequences:
        if sequence.finish_reason == "no room":
            assert sequence.length > len(simulation.slots)
        else:
            assert (sequence.finish_reason == "stop") == (sequence.output[-1] == END)
            assert sequence.finish_reason == "stop" or len(sequence.output) == sequence.max_tokens


def test_rows_that_arrive_together_share_their_prefix_to_the_token():
    scheduler = Scheduler(BlockPool(32), 16, 500, 8, frozenset())
    for last in (1, 2, 3):
        prompt = Prompt([*range(37), last, last])
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"root", 16), 1))
    assert [(c.start, c.stop) for c in scheduler.schedule().chunks] == [(0, 39), (37, 39), (37, 39)]


def prefill_of(scheduler, *prompts):
    """What each of the prompts, which arrive together, computes."""
    for prompt in prompts:
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"root", 16), 1))
    step = scheduler.schedule()
    scheduler.complete(step, [1] * len(prompts))
    return [chunk.stop - chunk.start for chunk in step.chunks]


def asking(item, *question):
    """A system prompt of 21 tokens, an item of 30, and a question."""
    placed = PlacedItem(bytes([item]) * 32, (Run(21, 30),))
    return Prompt([*range(10, 31), *[MEDIA] * 30, *question], (placed,))


def recurrent_scheduler(snapshots=32):
    return Scheduler(BlockPool(400), 16, 5000, 64, frozenset(), StatePool(64, snapshots))


def test_states_are_kept_where_waiting_rows_part():
    prompts = [
        asking(1, 1, 2, 3),
        asking(1, 1, 2, 4),
        asking(1, 5, 6),
        asking(1, 5, 6),
        asking(2, 1),
    ]
    assert prefill_of(recurrent_scheduler(), *prompts) == [54, 1, 2, 1, 31]


def test_rows_that_come_later_find_states_around_an_item():
    scheduler = recurrent_scheduler()
    prompts = [asking(1, 1, 2), asking(1, 3, 4), asking(2, 1, 2)]
    assert [prefill_of(scheduler, prompt) for prompt in prompts] == [[53], [2], [32]]


def test_texts_that_come_one_by_one_show_where_they_part():
    scheduler = recurrent_scheduler()
    prompts = [Prompt([*range(37), last, last]) for last in (1, 2, 3)]
    assert [prefill_of(scheduler, prompt) for prompt in prompts] == [[39], [39], [2]]


def test_the_state_after_the_system_prompt_outlives_those_after_it():
    scheduler = recurrent_scheduler(snapshots=4)
    prefill_of(scheduler, *(asking(1, first, last) for first in range(9) for last in (1, 2)))
    assert prefill_of(scheduler, asking(1, 99), asking(2, 1)) == [1, 31]


def test_a_spoiled_row_leaves_no_state_behind():
    scheduler, prompt = recurrent_scheduler(), asking(1, 1, 2)
    chain = BlockChain(prompt, b"root", 16)
    scheduler.waiting.append(Sequence(b"", prompt, chain, 1))
    step = scheduler.schedule()
    assert scheduler.states.longest_prefix(chain, 53) == 51
    scheduler.complete(step, [NO_TOKEN])
    assert scheduler.states.longest_prefix(chain, 53) == 0


def test_the_longest_idle_block_is_evicted_first():
    pool = BlockPool(2)
    contents = [BlockChain(Prompt([token]), b"root", 1).contents[0] for token in (1, 2)]
    blocks = [pool.allocate(), pool.allocate()]
    for block, content in zip(blocks, contents, strict=True):
        pool.remember(block, b"root", content)
        pool.release(block)
    assert pool.allocate() == blocks[0]
    assert [pool.nearest(b"root", content)[1] for content in contents] == [0, 1]
