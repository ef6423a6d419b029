"""Decides which tokens each step computes. It has no tensors."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mmbatch.models.kernels.recurrent.states import Segment
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.sequence import Sequence

MOST_SCORED = 256  # about this many tokens of a step get logits for choices, which take memory


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes: at least one, from `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    needs_logits: bool  # whether a token is to be sampled after it
    segments: tuple[Segment, ...] = ()  # the same tokens, for recurrent layers

    @property
    def scored(self) -> range:
        """The places of its sequence's branch that it holds."""
        if not self.sequence.branch:
            return range(0)
        first = self.sequence.first_with_logits
        return range(max(self.start - first, 0), self.stop - first)


@dataclass
class Step:
    """One pass through the model. It has at most one chunk of each sequence."""

    chunks: list[Chunk] = field(default_factory=list)
    copies: dict[int, int] = field(default_factory=dict)  # target slot: source slot
    borrowed: list[int] = field(default_factory=list)  # sources of copies, held for this step
    ended: list[Sequence] = field(default_factory=list)
    scored: list[Chunk] = field(default_factory=list)  # the chunks that have scored places
    tokens: int = 0
    prefill_tokens: int = 0


class CachedPrefix(NamedTuple):
    """What the prefix cache has of a prompt: whole blocks, then the start of one more."""

    blocks: list[int]
    partial_block: int = 0
    partial_tokens: int = 0
    known_tokens: int = 0  # that it has KV of, even where the prompt can't go on from there


class Scheduler:
    """First come, first served, within a budget of tokens per step.

    A sequence is admitted only when all before it are scheduled to their end, and a block is
    offered for reuse as soon as it is scheduled. So rows that share a prefix never miss together.
    Whole blocks are shared; from the block where two prompts part, the common tokens are copied.
    A model with recurrent layers has `states`, and can go on only from where it has a snapshot.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_tokens: int,
        batch_tokens: int,
        max_sequences: int,
        end_tokens: frozenset[int],
        states: StatePool | None = None,
    ) -> None:
        self.pool = pool
        self.states = states
        self.block_tokens = block_tokens
        self.batch_tokens = batch_tokens
        self.max_sequences = max_sequences
        self.end_tokens = end_tokens
        self.good_budgets: list[int] = []  # rising; a step's last prefill is cut to reach one
        self.least_admitted = 1  # admission begins only when there is room for this many
        self._is_admitting = False
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def has_room_for(self, sequence: Sequence) -> bool:
        """Whether it fits with the whole pool to itself."""
        return self._blocks_for(sequence) <= self.pool.size

    def may_preempt(self) -> bool:
        """Whether the running sequences need more blocks than there are."""
        available = self.pool.available
        if available >= len(self.running) and not any(one.guide for one in self.running):
            return False
        return sum(self._blocks_for(one) - len(one.blocks) for one in self.running) > available

    def schedule(self) -> Step:
        """The next step. It must be completed before another is scheduled."""
        step = Step()
        budget = self.good_budgets[-1] if self.good_budgets else self.batch_tokens
        while self.waiting and not self.has_room_for(self.waiting[0]):
            step.ended.append(self._end_for_room(self.waiting.popleft()))
        preempted = self._grow_running(step)
        for sequence in self.running:
            start = sequence.computed
            decodes = start >= sequence.prompt_length and start + 1 == sequence.length
            if decodes and step.tokens < budget and not (sequence.branch or self.states):
                # Most chunks are such, and none of `_advance`'s cases concerns them.
                sequence.computed += 1
                step.chunks.append(Chunk(sequence, start, start + 1, True))
                step.tokens += 1
            else:
                self._advance(sequence, budget, step)
        if not preempted:
            self._admit_waiting(budget, step)
        return step

    def complete(self, step: Step, tokens: list[int]) -> list[Sequence]:
        """Take one token for each chunk that needed logits. Returns the sequences that ended."""
        sampled = [chunk.sequence for chunk in step.chunks if chunk.needs_logits]
        for sequence, token in zip(sampled, tokens, strict=True):
            sequence.append(token, self.end_tokens)
        return self.close(step)

    def close(self, step: Step) -> list[Sequence]:
        """Like `complete`, for a caller that gives the sequences their tokens itself."""
        for block in step.borrowed:
            self.pool.release(block)
        still_running = []
        for sequence in self.running:
            if sequence.branch and sequence.computed == sequence.length:
                sequence.finish_reason = "stop"
            if not sequence.finish_reason:
                still_running.append(sequence)
            elif sequence.chain and sequence.is_spoiled:
                self._try_again_unshared(sequence)
            else:
                self._release(sequence)
                step.ended.append(sequence)
        self.running = still_running
        return step.ended

    def restart(self, sequence: Sequence, chain: BlockChain | None) -> None:
        """Between steps: drop a running sequence's KV, to compute it again under other keys."""
        self._release(sequence)
        self.running.remove(sequence)
        sequence.chain = chain
        self.waiting.appendleft(sequence)

    def _try_again_unshared(self, sequence: Sequence) -> None:
        """A NaN survives attention's weight of zero, so it spoils the tokens before it too.

        Those may be a prefix that other rows share. So a spoiled sequence's blocks leave the prefix
        cache, and it fails only if it is spoiled again when it has computed every token itself.
        """
        for block in sequence.blocks:
            self.pool.withdraw(block)
        if self.states:
            self.states.withdraw(sequence)
        self._release(sequence)
        sequence.take_back_end()
        sequence.chain = None
        self.waiting.appendleft(sequence)

    def _grow_running(self, step: Step) -> bool:
        """Give each running sequence its next block. True if any was preempted for that."""
        preempted = False
        for sequence in self.running:  # preemption shortens it from its end
            length = sequence.prompt_length + len(sequence.output)
            while 0 < len(sequence.blocks) * self.block_tokens < length:
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt_youngest(step)
                    preempted = True
        return preempted

    def _preempt_youngest(self, step: Step) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        if self.running:
            self.waiting.appendleft(youngest)
        else:  # it had the whole pool to itself
            step.ended.append(self._end_for_room(youngest))

    def _admit_waiting(self, budget: int, step: Step) -> None:
        room = self.max_sequences - len(self.running)
        if room < self.least_admitted and not self._is_admitting:
            return
        while self.waiting and step.tokens < budget and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            scored = sum(len(chunk.scored) for chunk in step.scored)
            if scored >= MOST_SCORED or not self._allocate(sequence, step, sequence.length):
                break
            self.running.append(self.waiting.popleft())
            if not self.waiting or len(self.running) == self.max_sequences:
                budget = self._rounded_budget(sequence, budget, step)
            self._advance(sequence, budget, step)
        self._is_admitting = step.tokens >= budget

    def _rounded_budget(self, last: Sequence, budget: int, step: Step) -> int:
        """What it leaves of the last prefill goes in the next step, in place of idle tokens."""
        wanted = step.tokens + last.length - last.computed
        reached = bisect_right(self.good_budgets, wanted)
        if reached and self.good_budgets[reached - 1] > step.tokens:
            return self.good_budgets[reached - 1]
        return budget

    def _allocate(self, sequence: Sequence, step: Step, most_cached: int) -> bool:
        """Give a waiting sequence all its blocks, cached where possible. False if too few."""
        shared, source, copied, known_tokens = self._cached_prefix(sequence, most_cached)
        fresh = self._blocks_for(sequence) - len(shared)
        idle_shared = sum(not self.pool.holders[block] for block in shared)
        spare = self.pool.available - fresh - idle_shared
        if spare < 0:
            return False
        if copied and not spare and not self.pool.holders[source]:
            # The source's own block is needed.
            return self._allocate(sequence, step, len(shared) * self.block_tokens)
        for block in shared:
            self.pool.hold(block)
        if copied:
            self.pool.hold(source)
            step.borrowed.append(source)
        sequence.blocks = shared + [self.pool.allocate() for _ in range(fresh)]
        sequence.computed = len(shared) * self.block_tokens + copied
        if self.states:
            self.states.admit(sequence, known_tokens)
        target = sequence.blocks[len(shared)]
        for offset in range(copied):
            # Copies run together, so a copy of a copy reads the original.
            slot = source * self.block_tokens + offset
            step.copies[target * self.block_tokens + offset] = step.copies.get(slot, slot)
        return True

    def _cached_prefix(self, sequence: Sequence, most: int) -> CachedPrefix:
        chain = sequence.chain
        if not chain:
            return CachedPrefix([])
        blocks: list[int] = []
        length = 0
        for parent, content in zip(chain.parents, chain.contents, strict=True):
            block, tokens = self.pool.nearest(parent, content)
            blocks.append(block)
            length += tokens
            if tokens < self.block_tokens:
                break
        known_tokens = min(length, sequence.first_with_logits)
        length = min(known_tokens, most)
        span = sequence.span_across(length)
        if span:
            length = span.start
        if self.states:
            length = self.states.longest_prefix(chain, length)
        whole, rest = divmod(length, self.block_tokens)
        return CachedPrefix(blocks[:whole], blocks[whole] if rest else 0, rest, known_tokens)

    def _advance(self, sequence: Sequence, budget: int, step: Step) -> None:
        """Schedule a sequence's next tokens, until the step has `budget`."""
        start = sequence.computed
        stop = min(sequence.length, start + budget - step.tokens)
        if stop <= start:
            return
        span = sequence.span_across(stop)
        if span:  # its first token needs the KV of its last, so the step passes its budget
            stop = span.stop
        if self.states and sequence.branch and stop > sequence.prompt_length:
            stop = sequence.length  # no one state could stand for a part of a tree
        sequence.computed = stop
        needs_logits = stop == sequence.length and not sequence.branch
        chunk = Chunk(sequence, start, stop, needs_logits)
        if self.states:
            chunk.segments = self.states.segments(sequence, start, stop, self.waiting)
        step.chunks.append(chunk)
        if chunk.scored:
            step.scored.append(chunk)
        step.tokens += stop - start
        step.prefill_tokens += max(min(stop, sequence.prompt_length) - start, 0)
        if sequence.chain and start < sequence.prompt_length:
            self._offer_blocks(sequence, sequence.chain, start)

    def _offer_blocks(self, sequence: Sequence, chain: BlockChain, start: int) -> None:
        """Put the prompt's blocks that were filled from token `start` on in the prefix cache."""
        if sequence.computed >= sequence.prompt_length:
            filled = len(chain.contents)  # the last one too, however short
        else:
            filled = sequence.computed // self.block_tokens
        for index in range(start // self.block_tokens, filled):
            self.pool.remember(sequence.blocks[index], chain.parents[index], chain.contents[index])

    def _release(self, sequence: Sequence) -> None:
        # Tail first, so that the prefix, which more rows share, is evicted last.
        while sequence.blocks:
            self.pool.release(sequence.blocks.pop())
        sequence.computed = 0
        if self.states:
            self.states.release(sequence)

    def _blocks_for(self, sequence: Sequence) -> int:
        return (sequence.length + self.block_tokens - 1) // self.block_tokens

    @staticmethod
    def _end_for_room(sequence: Sequence) -> Sequence:
        sequence.finish_reason = "no room"
        return sequence
