"""Which of several independent runs this one is."""

import re
from typing import NamedTuple

MOST_SHARDS = 100_000


class Shard(NamedTuple):
    number: int  # from 0
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match:
            raise ValueError("write it as I/N, such as 0/8 for the first of eight")
        shard = cls(int(match[1]), int(match[2]))
        if not 0 < shard.total <= MOST_SHARDS:
            raise ValueError(f"N is from 1 to {MOST_SHARDS:,}")
        if shard.number >= shard.total:
            raise ValueError(f"shards count from 0, so the last is {shard.total - 1}/{shard.total}")
        return shard

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


WHOLE = Shard(0, 1)
"""A job without `shard`."""
