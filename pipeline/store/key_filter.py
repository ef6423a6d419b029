"""A set of keys in a few bytes each, to send to the driver and to ask about many keys at once."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

SHORT_KEY_BYTES = 12  # the start of a key, which is enough to tell it from the others
ROOMY_BYTES = 4  # for each key; 1 in 2,000 others then passes for one of them
TIGHT_BYTES = 2  # 1 in 200
BITS_SET = 8
KEYS_AT_ONCE = 65_536
SHORT_KEY = np.dtype([("word", "<u4"), ("bits", "u1", BITS_SET)])


class Probes:
    """Keys, made ready once for any number of filters. They are hashes already."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        parts = np.frombuffer(b"".join([key[:SHORT_KEY_BYTES] for key in keys]), SHORT_KEY)
        self.words = parts["word"].astype(np.int64)
        bits = np.uint64(1) << (parts["bits"] % 64).astype(np.uint64)
        self.masks = np.bitwise_or.reduce(bits, axis=1)


class KeyFilter:
    """A blocked Bloom filter: each key sets bits of one word.

    Keys for which there is no room are left out, since a crowded filter would claim every key.
    """

    def __init__(self, keys: Iterable[bytes], count: int, most_bytes: int) -> None:
        self.count = min(count, most_bytes // TIGHT_BYTES)
        self._words = np.zeros(max(1, min(count * ROOMY_BYTES, most_bytes) // 8), np.uint64)
        included = islice(keys, self.count)
        while batch := list(islice(included, KEYS_AT_ONCE)):
            probes = Probes(batch)
            np.bitwise_or.at(self._words, probes.words % len(self._words), probes.masks)

    @property
    def size(self) -> int:
        return self._words.nbytes

    def has(self, probes: Probes) -> NDArray[np.bool_]:
        words = self._words[probes.words % len(self._words)]
        return np.asarray(words & probes.masks == probes.masks)
