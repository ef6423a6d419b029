"""Holds the parts against the input: which are outdated, and which rows each is to hold."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa

from mmbatch.jobs.output.kept import digest_table
from mmbatch.jobs.output.matching import OldRow, RowMatcher
from mmbatch.jobs.output.parts import Footer, Outcomes, schema_of_parts, stored_part
from mmbatch.jobs.output.table import CurrentPart, Table


@dataclass
class Outdated:
    parts: list[str] = field(default_factory=list)
    other_schema: bool = False  # whether any of them has one


def confirm_part(table: Table, name: str) -> bool:
    """Whether a part agrees with the rows scanned so far. If it does, its rows are placed."""
    with stored_part(table.folder, name) as part:
        outcomes = part.outcomes()
        if not _is_current(table, part.footer, outcomes):
            return False
        failed = np.flatnonzero(outcomes.failed).tolist()
        failures = part.answers_at(failed)
        row_count = len(outcomes.row_keys)
        size = max(part.size, row_count * table.kept.bytes_per_row)
    table.placement.place(outcomes.row_keys, name if failed else None)
    if failed:
        table.placement.note_old_errors(failures)
        errors = {at: str(failure.error) for at, (_, failure) in zip(failed, failures, strict=True)}
        table.placement.note_shown(outcomes.row_keys, errors)
    fill = table.capacity.for_merging.fill(row_count, size)
    table.current[name] = CurrentPart(fill, lacks_answers=bool(failed))
    return True


def find_outdated(table: Table) -> Outdated:
    """After the scan. Places each input row that a part holds, in any form."""
    outdated = Outdated()
    for name in table.folder.parts():
        if name not in table.current and not confirm_part(table, name):
            outdated.parts.append(name)
    if not outdated.parts:
        return outdated
    no_rows = table.kept.take([])
    schema = schema_of_parts(no_rows, table.tasks, table.ledger.row_columns)
    with closing(RowMatcher(_columns_of(no_rows))) as matcher:
        for number, name in enumerate(outdated.parts):
            with stored_part(table.folder, name) as part:
                outcomes = part.outcomes()
                failures = part.answers_at(np.flatnonzero(outcomes.failed).tolist())
                kept = part.kept(table.kept.schema.names)
                outdated.other_schema |= not schema.equals(part.file.schema_arrow)
            table.placement.note_old_errors(failures)
            matcher.add_old(number, _old_rows(table, part.footer, outcomes), kept)
        not_placed = table.placement.not_placed()
        while rows := dict(islice(not_placed, table.most_rows)):
            matcher.add_new(rows, _columns_of(table.kept_of(list(rows))))
        table.placement.assign(
            (row_key, outdated.parts[number], may_wait)
            for row_key, number, may_wait in matcher.pairs()
        )
    return outdated


def _is_current(table: Table, footer: Footer, outcomes: Outcomes) -> bool:
    row_count = len(outcomes.row_keys)
    has_own_columns = (footer.tasks, footer.rows) == (table.tasks, table.ledger.row_columns)
    if not has_own_columns or row_count > table.most_rows:
        return False
    if not row_count and table.ledger.row_count:  # an empty part stands only for an empty table
        return False
    if not table.placement.awaits(outcomes):
        return False
    return footer.kept == digest_table(table.kept_of(outcomes.row_keys))


def _old_rows(table: Table, footer: Footer, outcomes: Outcomes) -> list[OldRow]:
    """A row waits in the table for a second try or a new task. An edited one is a new row."""
    tasks = len(footer.tasks)
    other_tasks = footer.tasks != table.tasks
    requests = outcomes.requests()
    has_failed = np.asarray(outcomes.failed.reshape(-1, tasks).any(axis=1)).tolist()
    rows = []
    for number, row_key in enumerate(outcomes.row_keys):
        own_requests = requests[number * tasks : (number + 1) * tasks]
        rows.append(OldRow(row_key, own_requests, may_wait=other_tasks or has_failed[number]))
    return rows


def _columns_of(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
