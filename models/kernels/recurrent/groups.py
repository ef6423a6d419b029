"""Sorts a step's segments into groups that are computed together. It has no tensors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.recurrent.delta_rule import BLOCK_TOKENS
from mmbatch.models.kernels.recurrent.states import SPARE_SLOT, Segment

FREE_PADDING = 128  # tokens that cost less than one more group would

ArrayT = TypeVar("ArrayT")


class Group(NamedTuple, Generic[ArrayT]):
    """Segments that are padded to one width. Each is a line: its state's tail, then its tokens."""

    sources: ArrayT
    targets: ArrayT
    rows: ArrayT  # [segments, width], in the packed batch; padding repeats its segment's last
    is_real: ArrayT  # [segments, width]
    real_places: ArrayT  # where `is_real`, flattened, is set
    real_rows: ArrayT
    new_tails: ArrayT  # [segments, tail tokens], as places in all the lines, end to end
    horizons: ArrayT  # of trees: [segments, width]; otherwise empty
    lineages: ArrayT  # of trees: [tail tokens + 1, segments, width], as such places, oldest first


def in_groups(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Computing the groups in turn has the effect of computing the segments in turn."""
    alike = defaultdict(list)
    for wave, segment in zip(_waves(segments), segments, strict=True):
        is_tree = segment.horizons is not None
        alike[wave, min(segment.length, 2), is_tree].append(segment)
    for kind in sorted(alike):
        group: list[Segment] = []
        tokens = 0
        for segment in sorted(alike[kind], key=lambda segment: -segment.length):
            tokens += segment.length
            if group and (len(group) + 1) * group[0].length > 1.5 * tokens + FREE_PADDING:
                yield group
                group = []
                tokens = segment.length
            group.append(segment)
        yield group


def _waves(segments: Sequence[Segment]) -> Iterator[int]:
    """A segment waits for the one that writes its source, and for all that use its target."""
    written: dict[int, int] = defaultdict(int)  # by slot, the first wave after that
    used: dict[int, int] = defaultdict(int)
    for segment in segments:
        wave = max(written[segment.source], used[segment.target])
        used[segment.source] = max(used[segment.source], wave + 1)
        if segment.target != SPARE_SLOT:
            written[segment.target] = wave + 1
            used[segment.target] = wave + 1
        yield wave


def indices_of(segments: list[Segment], tail_tokens: int) -> Group[Ints]:
    """`segments` are one of `in_groups`."""
    starts, stops, sources, targets = np.array([segment[:4] for segment in segments], np.int64).T
    lengths = (stops - starts)[:, None]
    width = int(lengths.max())
    is_tree = segments[0].horizons is not None
    if width > BLOCK_TOKENS and not is_tree:
        width += -width % BLOCK_TOKENS
    is_real = np.arange(width) < lengths
    rows = starts[:, None] + np.minimum(np.arange(width), lengths - 1)
    line_starts = np.arange(len(segments))[:, None] * (tail_tokens + width)
    horizons = np.empty(0, np.int64)
    lineages = np.empty(0, np.int64)
    if is_tree:
        horizons = np.tile(np.arange(1, width + 1), (len(segments), 1))
        for line, segment in enumerate(segments):
            assert segment.horizons is not None
            horizons[line, : segment.length] = segment.horizons
        lineages = line_starts + _lineages(horizons, tail_tokens)
    return Group(
        sources=sources,
        targets=targets,
        rows=rows,
        is_real=is_real.astype(np.int64),
        real_places=np.flatnonzero(is_real),
        real_rows=rows[is_real],
        new_tails=line_starts + lengths + np.arange(tail_tokens),
        horizons=horizons,
        lineages=lineages,
    )


def _lineages(horizons: Ints, tail_tokens: int) -> Ints:
    """Each token's nearest ancestors and itself, as places in its line."""
    trees, width = horizons.shape
    places = np.arange(width)
    is_ancestor = (places < places[:, None]) & (places[:, None] < horizons[:, None])
    in_tree = np.where(is_ancestor, places, -1).max(-1) + tail_tokens
    in_tail = np.tile(np.arange(tail_tokens) - 1, (trees, 1))
    parents = np.concatenate([in_tail, in_tree], 1)
    generations = [np.tile(places + tail_tokens, (trees, 1))]
    for _ in range(tail_tokens):
        generations.insert(0, np.take_along_axis(parents, generations[0], 1))
    return np.stack(generations)
