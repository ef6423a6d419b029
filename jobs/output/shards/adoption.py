"""After a change of N, each shard moves its rows out of the former parts, and into its own.

A row leaves its former part before it enters a new one, so it is never in the table twice.
Its answer is set aside in between, so a kill loses none.
"""

import io
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mmbatch.jobs.output import names
from mmbatch.jobs.output.files import footer_of
from mmbatch.jobs.output.locked_files import LockedFiles
from mmbatch.jobs.output.names import ADOPTED, ASIDE, COPY, PART, stem_of
from mmbatch.jobs.output.shards.leftovers import footer_of_moved_rows, gather_leftovers, write_rows
from mmbatch.jobs.spec.shard import WHOLE

OwnRows = Callable[[pa.Array], pa.Array]
"""Tells for each of these row indices whether the row is this shard's."""
PART_TURNS = [f"parts-{digit:x}" for digit in range(16)]
"""One for each first digit of a part's name, so that many shards can adopt at once."""


def adopt(folder: LockedFiles, own_rows: OwnRows, input_rows: int) -> None:
    former = folder.former_parts()
    first = folder.shard.number % len(PART_TURNS)
    for turn in PART_TURNS[first:] + PART_TURNS[:first]:
        parts = [part for part in former if _turn_of(part) == turn]
        if parts:
            with folder.turn(turn):
                for part in parts:
                    _take_rows(folder, part, own_rows, input_rows)


def forget_other_changes(folder: LockedFiles) -> None:
    """When a run starts. N may be changing back, before the last change has come to its end."""
    for name in folder.hidden_files():
        if stem_of(name) == ADOPTED and not folder.is_siblings(name):
            folder.remove_all([name])
        elif name.endswith(COPY) and folder.is_own(name):
            # This run may rewrite the part, and then the copy no longer stands for it.
            part = name.rpartition("/")[2].removesuffix(COPY) + PART
            if folder.exists(part):
                folder.publish(name, folder.new_name(COPY))


def end_change(folder: LockedFiles) -> None:
    """When a run has finished. The last of the N removes what was kept for the others."""
    if folder.shard == WHOLE:
        _remove_leftovers(folder)
        return
    if not (folder.former_parts() or folder.hidden_files(COPY) or folder.borrowed_records()):
        return
    folder.write_bytes(folder.fixed_name(ADOPTED), b"")
    marks = [name for name in folder.hidden_files() if stem_of(name) == ADOPTED]
    if len(marks) == folder.shard.total:
        with folder.turn(*PART_TURNS):
            _remove_leftovers(folder)
        folder.remove_all(marks)


def _remove_leftovers(folder: LockedFiles) -> None:
    for part in folder.former_parts():  # only if the shards saw different inputs
        folder.publish(part, names.out_of_sight(part, ASIDE))
    gather_leftovers(folder)
    folder.remove_all(folder.borrowed_records())


def _turn_of(part: str) -> str:
    return f"parts-{part.removeprefix('part-')[0]}"


def _take_rows(folder: LockedFiles, part: str, own_rows: OwnRows, input_rows: int) -> None:
    try:
        content = folder.read(part)
        file = pq.ParquetFile(io.BytesIO(content))
    except FileNotFoundError:
        return  # a sibling has taken the last rows
    except pa.ArrowInvalid:
        return  # only `overwrite` gets this far with a damaged part, and deletes it
    table = file.read(use_threads=False)
    present = table.filter(pc.less(table["row_index"], input_rows))
    is_own = own_rows(present["row_index"].combine_chunks())
    own = present.filter(is_own)
    staying = present.filter(pc.invert(is_own))
    if len(staying) == len(table) > 0:
        return

    footer = footer_of(file)
    copy = names.out_of_sight(part, COPY)
    if footer.get("answers") and not folder.exists(copy):
        # If rows have moved in the input, a sibling's answers may be among those that leave.
        folder.write_bytes(copy, content)
    new_footer = footer_of_moved_rows(footer)
    aside = folder.new_name(ASIDE)
    if len(own):
        folder.replace(aside, partial(write_rows, own, new_footer))
    if len(staying):
        folder.replace(part, partial(write_rows, staying, new_footer))
    else:
        folder.remove(part)
    if len(own):
        folder.publish(aside, folder.new_name(PART))
