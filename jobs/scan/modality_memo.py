"""Remembers what a Parquet file's column of bytes holds.

To see its first cells, Arrow must read their whole page, which is often 100 MB of media.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from mmbatch.jobs.scan.splits import version_of_input
from mmbatch.jobs.scan.stamps import Stamper
from mmbatch.jobs.sources.rows import RowFile
from mmbatch.models.cache_folder import cache_folder
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.media.sniff import CELL_MODALITIES

MEMO_VERSION = 1  # raise it when modalities are told apart in another way
LARGE_BYTES = 1 << 20  # a smaller row group is simply read


def remembered_modality(file: RowFile, name: str, find: Callable[[], str | None]) -> str | None:
    """`find` must depend on nothing but this file. None if it finds none, or the file is small."""
    groups = file.row_groups([name])
    if not groups or groups[0].size < LARGE_BYTES:
        return None
    version = version_of_input(file.file, Stamper())
    if not version:
        return None
    key = hash_fields(os.fsencode(file.file.address), name).hex()[:32]
    memo = cache_folder() / f"modalities-{MEMO_VERSION}" / key
    with suppress(OSError, ValueError):
        modality, _, noted_version = memo.read_text().partition(" ")
        if noted_version == version and modality in CELL_MODALITIES:
            return modality
    found = find()
    if found:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(f"{found} {version}")
    return found
