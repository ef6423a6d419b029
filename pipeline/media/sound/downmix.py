"""Mixes channels into one, where their plain mean would lose the sound too."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.inputs.processed import AUDIO_RATE, Samples

Channels = NDArray[np.float32]
"""[time, channels]"""

BLOCK = AUDIO_RATE // 2
MOMENT = AUDIO_RATE // 50
SILENT_POWER = 1e-8  # -80 dB
# The power of the channels' sum, as a share of the sum of their powers. Unrelated channels give 1.
CANCELLED = 1 / 12
WEAKENED = 1 / 2
LIVE = 1 / 16  # a channel with this share of the loudest one's power counts in full


class _Block(NamedTuple):
    channels: Channels
    powers: NDArray[np.float32]
    is_cancelled: bool


def downmixed(pieces: Iterable[Channels]) -> Iterator[Samples]:
    """Opposite phase seldom starts with a block, so a cancelled one's neighbours are mended too."""
    before = None
    block = None
    for after in chain(map(_measured, _blocks(pieces)), [None]):
        if block:
            channels = block.channels
            if any(near and near.is_cancelled for near in (before, block, after)):
                channels = _in_phase(block)
            yield _mean_of_live(channels, block.powers)
        before, block = block, after


def _blocks(pieces: Iterable[Channels]) -> Iterator[Channels]:
    """The last block takes the remainder, which would be too short to judge."""
    waiting = []
    count = 0
    for piece in pieces:
        waiting.append(piece)
        count += len(piece)
        if count >= 2 * BLOCK:
            rest = np.concatenate(waiting)
            while len(rest) >= 2 * BLOCK:
                yield rest[:BLOCK]
                rest = rest[BLOCK:]
            waiting = [rest]
            count = len(rest)
    if count:
        yield np.concatenate(waiting)


def _measured(channels: Channels) -> _Block:
    if channels.shape[1] == 1:  # it has nothing to be weighed against
        return _Block(channels, np.ones(1, np.float32), False)
    by_channel = np.ascontiguousarray(channels.T)
    powers = by_channel.var(axis=1)
    is_audible = powers.max() > SILENT_POWER
    is_cancelled = is_audible and by_channel.sum(axis=0).var() < CANCELLED * powers.sum()
    return _Block(channels, powers, bool(is_cancelled))


def _in_phase(block: _Block) -> Channels:
    """In each moment that the sum weakens, turns over the channels that oppose a leading one."""
    # The first strong one: the loudest of two equal channels would change from block to block.
    leader = int(np.argmax(block.powers >= LIVE * block.powers.max()))
    mended = block.channels.copy()
    for start in range(0, len(mended), MOMENT):
        moment = mended[start : start + MOMENT]
        centred = moment - moment.mean(axis=0)
        products = centred.T @ centred
        if products.sum() < WEAKENED * products.trace():
            moment[:, products[leader] < 0] *= -1
    return mended


def _mean_of_live(channels: Channels, powers: NDArray[np.float32]) -> Samples:
    """All channels are added, but beyond stereo the quiet ones don't make the rest quieter."""
    # The mean: FFmpeg's own mix of two equal channels is 1.41 times as loud.
    mean: Samples = channels.mean(axis=1)
    if len(powers) > 2 and powers.max() > SILENT_POWER:
        live_count = np.minimum(1, powers / (LIVE * powers.max())).sum()
        mean *= len(powers) / live_count
    return mean
