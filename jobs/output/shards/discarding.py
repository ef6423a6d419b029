"""What `overwrite` deletes, and how a later run ends a deletion that was cut short."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mmbatch.jobs.output.locked_files import LockedFiles
from mmbatch.jobs.output.names import (
    ASIDE,
    COPY,
    DISCARDED,
    NOTE,
    OWN,
    REPORT,
    owner_of,
    stem_of,
    tagged,
)
from mmbatch.jobs.output.shards.adoption import PART_TURNS
from mmbatch.jobs.spec.shard import WHOLE, Shard

Agrees = Callable[[dict[str, Any]], bool]
"""Whether answers from these settings may share a table with this run's."""


def files_to_discard(folder: LockedFiles, agrees: Agrees) -> list[str]:
    """All files with answers, but for those of siblings whose settings agree.

    Such a sibling may have overwritten its own already, or may be running.
    """
    files = []
    of_siblings: dict[Shard, list[str]] = defaultdict(list)
    for name in _answer_files(folder):
        if folder.is_siblings(name) and not name.endswith(COPY):
            of_siblings[owner_of(name)].append(name)
        else:
            files.append(name)
    for parts in of_siblings.values():
        # A shard publishes new answers only after all its old ones are gone, so one part tells.
        sample = folder.first_with_answers(parts)
        if sample and not agrees(sample[1]):
            files += parts
    return files


def discard(folder: LockedFiles, agrees: Agrees) -> None:
    """If this is cut short, no later run uses the answers that are left."""
    # A sibling could be moving former answers into a new file.
    turns = PART_TURNS if any(map(folder.is_former, _answer_files(folder))) else []
    with folder.turn(*turns):
        running = {owner_of(note) for note in folder.hidden_files(NOTE)}
        files = files_to_discard(folder, agrees)
        # A sibling that loses its answers has no longer finished.
        emptied = {owner_of(name) for name in files if folder.is_siblings(name)} - running
        folder.remove_all(f"{OWN}/{tagged(REPORT, sibling, '.json')}" for sibling in emptied)
        mark = folder.fixed_name(DISCARDED)
        folder.write_bytes(mark, b"" if folder.shard == WHOLE else json.dumps(files).encode())
        folder.remove_all([*files, mark])


def end_discards(folder: LockedFiles) -> None:
    """When a run starts."""
    for mark in folder.hidden_files():
        if stem_of(mark) == DISCARDED:
            # Listed first: while the mark is still there, no shard has written a new part.
            files = _answer_files(folder)
            with suppress(FileNotFoundError):
                listed = folder.read(mark)
                if listed:
                    files = json.loads(listed)
                folder.remove_all([*files, mark])


def _answer_files(folder: LockedFiles) -> list[str]:
    parts = folder.all_parts()
    return parts + [name for name in folder.hidden_files() if name.endswith((ASIDE, COPY))]
