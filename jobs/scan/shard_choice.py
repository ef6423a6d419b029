"""Says which shard a row belongs to. It opens no file and fetches no URL."""

import os
from pathlib import Path

from blake3 import blake3

from mmbatch.jobs.scan.clips import values_of
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.prompts import FilledRow, own_items
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer


def shard_of(row: FilledRow, locator: Locator, shards: int) -> int:
    """Rows on one item meet, and so do the repeats of a row, which are numbered for sampling."""
    return int.from_bytes(blake3(_mark_of(row, locator)).digest(8)) % shards


def _mark_of(row: FilledRow, locator: Locator) -> bytes:
    """The first media cell's path, URL or bytes. Without media, the text."""
    texts = []
    for messages in row.tasks:
        if isinstance(messages, Answer):
            continue
        for item in own_items(messages):
            value = values_of(item)[0]
            if isinstance(value, Path):  # hosts may mount the media in different places
                return os.fsencode(locator.from_root(value))
            return value.encode() if isinstance(value, str) else bytes(value)
        texts += [str(part) for message in messages for part in message.parts]
    return hash_fields(*texts)
