"""Scans an input as a run does, without a model."""

from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from mmbatch.jobs.run.preflight import make_scanner, open_input
from mmbatch.jobs.spec.job import Job


@dataclass
class Scan:
    kinds: dict
    kept: list
    parts: list  # of each row: its texts, and the content of its items
    errors: list


def scan(source, prompt="{x}", **keys):
    if isinstance(source, dict):
        source = pa.table(source)
    if hasattr(source, "__fspath__"):
        source = str(source)
    job = Job(input=source, model="none", prompt=prompt, **keys)
    rows, columns = open_input(job, None)
    found = Scan(columns.kinds, columns.kept, [], [])
    with closing(make_scanner(job, rows, columns, {})) as scanner:
        for (row,) in scanner.scan_rows(rows.batches(scanner.column_names)):
            parts = [part for message in row.request.messages for part in message.parts]
            found.parts.append(
                [part if isinstance(part, str) else row.content(part.item.digest) for part in parts]
            )
            found.errors.append(row.failure.error if row.failure else None)
    return found
