"""Item runs: the one description of where a media item lies in a prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import index
from typing import Any, NewType

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.errors import RowError

ItemKey = NewType("ItemKey", bytes)
"""Names an item's embeddings: its content, and everything that shapes them."""

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Run:
    """Contiguous tokens of one item. Each takes one encoder row, unless it is a wrapper."""

    start: int
    length: int
    wrappers: tuple[int, ...] = ()  # offsets from `start`

    @property
    def stop(self) -> int:
        return self.start + self.length

    def shifted(self, by: int) -> "Run":
        return Run(self.start + by, self.length, self.wrappers)

    def to_record(self) -> list[Any]:
        return [self.start, self.length, list(self.wrappers)]

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "Run":
        start, length, wrappers = record
        return cls(index(start), index(length), tuple(map(index, wrappers)))


@dataclass(frozen=True)
class ItemLayout:
    """Enough to place an item in a prompt without its pixels.

    `token_ids` reach from the item's first special token to its last, and `runs` count from their
    start. Text outside them stays text, because it must be tokenised with its neighbours.
    """

    token_ids: tuple[int, ...]
    runs: tuple[Run, ...]
    text_before: str = ""
    text_after: str = ""
    positions: tuple[int, ...] = ()  # three for each token, from zero; none if they just count up

    def to_record(self) -> dict[str, Any]:
        return {**vars(self), "runs": [run.to_record() for run in self.runs]}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "ItemLayout":
        runs = tuple(map(Run.from_record, record["runs"]))
        return cls(
            token_ids=tuple(record["token_ids"]),
            runs=runs,
            text_before=record["text_before"],
            text_after=record["text_after"],
            positions=tuple(record["positions"]),
        )


@dataclass(frozen=True)
class PlacedItem:
    """One appearance of an item in a prompt."""

    key: ItemKey
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    items: tuple[PlacedItem, ...] = ()
    positions: Ints | None = None  # [tokens, 3]; None if they just count up
    adapter: str = ""  # the name of the LoRA that answers it
    attended: tuple[ItemKey, ...] = ()  # items that the decoder reads from outside the prompt

    @property
    def item_keys(self) -> set[ItemKey]:
        return {*self.attended, *(item.key for item in self.items)}

    def positions_of(self, start: int, stop: int) -> Ints:
        """[tokens, 3]. Past the prompt's end they go on from its largest position."""
        if self.positions is None:
            return np.arange(start, stop)[:, None].repeat(3, 1)
        count = len(self.positions)
        later = np.arange(max(start, count), stop) - count + self._largest_position + 1
        return np.concatenate([self.positions[start:stop], later[:, None].repeat(3, 1)])

    @cached_property
    def _largest_position(self) -> int:
        return 0 if self.positions is None else int(self.positions.max())

    def validate(self) -> None:
        if not self.token_ids:
            raise RowError("the prompt has no tokens")
        if not all(item.runs for item in self.items):
            raise RowError("an item has no runs")
        if self.positions is not None and self.positions.shape != (len(self.token_ids), 3):
            raise RowError("the prompt's positions don't match its tokens")
        validate_runs((run for item in self.items for run in item.runs), len(self.token_ids))


def validate_runs(runs: Iterable[Run], token_count: int) -> None:
    """Refuse runs that are empty, out of range, unordered or overlapping."""
    previous = None
    for run in runs:
        name = f"the item run at tokens {run.start} to {run.stop}"
        if run.length <= 0:
            raise RowError(f"{name} is empty")
        if run.start < 0 or run.stop > token_count:
            raise RowError(f"{name} is out of range: there are {token_count} tokens")
        if previous and run.start < previous.start:
            raise RowError(f"{name} is out of order: it follows one at {previous.start}")
        if previous and run.start < previous.stop:
            raise RowError(f"{name} overlaps the run before it, which ends at {previous.stop}")
        if list(run.wrappers) != sorted(set(run.wrappers) & set(range(run.length))):
            raise RowError(f"{name} has wrapper offsets that are unordered or outside it")
        previous = run


def check_fits(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise RowError(
            f"the prompt has at least {prompt_tokens} tokens, which leaves no room for an answer "
            f"in the model's context length of {context_tokens}"
        )


def spread_positions(token_count: int, blocks: Iterable[tuple[int, Ints]]) -> Ints:
    """Positions of [tokens, 3]. Each block, at its first token, gives its own from zero.

    Other tokens count up, and whatever follows a block goes on from its largest position.
    """
    positions = np.empty((token_count, 3), np.int64)
    done = following = 0
    for start, block in [*blocks, (token_count, positions[:0])]:
        positions[done:start] = following + np.arange(start - done)[:, None]
        following += start - done
        done = start + len(block)
        positions[start:done] = following + block
        following += int(block.max(initial=0)) + 1
    return positions


def embedding_count(runs: Iterable[Run]) -> int:
    return sum(run.length - len(run.wrappers) for run in runs)


def check_embedding_count(runs: Iterable[Run], encoder_rows: int) -> None:
    expected = embedding_count(runs)
    if expected != encoder_rows:
        raise RowError(
            f"the item's runs take {expected} embeddings, but the encoder gave {encoder_rows}"
        )


def embedding_places(runs: Iterable[Run]) -> Ints:
    """The token index of each encoder row, in order."""
    return np.concatenate(
        [np.delete(np.arange(run.start, run.stop), run.wrappers) for run in runs], dtype=np.int64
    )


def find_runs(
    token_ids: Sequence[int], embedding_id: int, wrapper_ids: set[int]
) -> tuple[Run, ...]:
    """One run for each stretch of embedding tokens, with the wrappers that touch it.

    Wrappers between two stretches open the later run.
    """
    runs: list[Run] = []
    marks = np.diff(np.asarray(token_ids) == embedding_id, prepend=False, append=False)
    stretches = np.flatnonzero(marks).reshape(-1, 2).tolist()
    next_start = len(token_ids)
    for first, last in reversed(stretches):
        start = first
        stop = last
        while start > 0 and token_ids[start - 1] in wrapper_ids:
            start -= 1
        while stop < next_start and token_ids[stop] in wrapper_ids:
            stop += 1
        wrappers = (*range(first - start), *range(last - start, stop - start))
        runs.append(Run(start, stop - start, wrappers))
        next_start = start
    return tuple(reversed(runs))
