"""Tells whether another host sees the driver's files. What the driver sees is what counts."""

import os
from collections.abc import Iterable, Mapping

from mmbatch.jobs.scan.notes import Notes, is_url_key
from mmbatch.jobs.scan.stamps import same_file, stamp_now


def sample_stamps(keys: Iterable[bytes], notes: Notes) -> dict[bytes, str | None]:
    """Of one file in each folder, and of every file that the scan could not read."""
    paths = [key for key in keys if not is_url_key(key)]
    seen = notes.seen() if paths else {}
    by_folder = {os.path.dirname(path): path for path in paths if path in seen}
    chosen = [*by_folder.values(), *(path for path in paths if path not in seen)]
    return {path: _stamp_if_readable(path) for path in chosen}


def sees_these_files(stamps: Mapping[bytes, str | None], notes: Notes) -> bool:
    """For the driver, with what `sample_stamps` gave on the other host."""
    own = {path: _stamp_if_readable(path) for path in stamps}
    differing = [path for path in stamps if stamps[path] != own[path]]
    if not differing:  # even the inodes agree, so it is one filesystem
        return True
    if not all(same_file(stamps[path], own[path]) for path in differing):
        return False
    # The host has copies, and any of them may be stale.
    files = {key: seen for key, seen in notes.seen().items() if not is_url_key(key)}
    return all(same_file(seen.stamp, stamp_now(path)) for path, seen in files.items())


def _stamp_if_readable(path: bytes) -> str | None:
    return stamp_now(path) if os.access(path, os.R_OK) else None
