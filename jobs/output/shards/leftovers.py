"""When a change of N ends, keeps those of the former files' answers that the table lacks.

Their rows have left the input, and may come back to any shard. So they go into files that no
shard owns and all read. Without this, each change of N would leave more files for good.
"""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.files import FOOTER_KEY, footer_of
from mmbatch.jobs.output.locked_files import LockedFiles
from mmbatch.jobs.output.names import ASIDE, COPY, NOBODY, random_name
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.spec.shard import WHOLE
from mmbatch.pipeline.scratch import scratch_database, select_columns

FILE_BYTES = 64 << 20
HASH_DIGITS = 15  # they fit an SQLite integer, and a collision would cost one answer set aside


class SeenAnswers:
    def __init__(self) -> None:
        self._database = scratch_database("CREATE TABLE seen (request INTEGER PRIMARY KEY)")

    def add(self, rows: pa.Table, tasks: list[AnswerColumns]) -> pa.Table:
        """Returns those of the rows that hold an answer not seen before."""
        new_rows: set[int] = set()
        for task in tasks:
            hashes = rows[task.outcome("request_hash")].to_pylist()
            errors = rows[task.outcome("error")].to_pylist()
            positions = {}
            for position, (request, error) in enumerate(zip(hashes, errors, strict=True)):
                if error is None:
                    positions[int(request[:HASH_DIGITS], 16)] = position
            listed = json.dumps(list(positions))
            unseen = "json_each(?) WHERE value NOT IN seen"
            (new,) = select_columns(self._database, ["value"], unseen, listed)
            self._database.execute(f"INSERT INTO seen SELECT value FROM {unseen}", (listed,))
            new_rows.update(positions[request] for request in new)
        return rows.take(pa.array(sorted(new_rows), pa.int64()))

    def close(self) -> None:
        self._database.close()


def gather_leftovers(folder: LockedFiles) -> None:
    """The new files are written before the former ones go."""
    former = folder.hidden_files(COPY) + list(filter(folder.is_former, folder.hidden_files(ASIDE)))
    if not former:
        return
    waiting: dict[tuple[str, pa.Schema], list[pa.Table]] = defaultdict(list)
    waiting_bytes = 0
    gathered = []
    with closing(SeenAnswers()) as seen:
        for _, rows, footer in _read_all(folder, folder.all_parts()):
            seen.add(rows, _tasks_of(footer))
        for name, rows, footer in _read_all(folder, former):
            gathered.append(name)
            lacking = seen.add(rows, _tasks_of(footer))
            if len(lacking):
                waiting[footer_of_moved_rows(footer), lacking.schema].append(lacking)
                waiting_bytes += lacking.nbytes
            if waiting_bytes >= FILE_BYTES:
                _write_all(folder, waiting)
                waiting.clear()
                waiting_bytes = 0
    _write_all(folder, waiting)
    folder.remove_all(gathered)


def footer_of_moved_rows(footer: dict[str, Any]) -> str:
    """Without a digest of its kept columns, a part is compared with the input row by row."""
    return json.dumps(footer | {"kept": ""})


def write_rows(rows: pa.Table, footer: str, stream: BinaryIO) -> None:
    with pq.ParquetWriter(stream, rows.schema, compression="zstd") as writer:
        writer.write_table(rows)
        writer.add_key_value_metadata({FOOTER_KEY: footer})


def _write_all(folder: LockedFiles, waiting: dict[tuple[str, pa.Schema], list[pa.Table]]) -> None:
    owner = WHOLE if folder.shard == WHOLE else NOBODY
    for (footer, _), tables in waiting.items():
        write = partial(write_rows, pa.concat_tables(tables), footer)
        folder.replace(random_name(owner, ASIDE), write)


def _read_all(
    folder: LockedFiles, names: list[str]
) -> Iterator[tuple[str, pa.Table, dict[str, Any]]]:
    """Each file's answers, without its kept columns. One that is gone or damaged is passed over."""
    for name in names:
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            file = pq.ParquetFile(io.BytesIO(folder.read(name)))
            footer = footer_of(file)
            columns = RowColumns(footer.get("excerpts")).names
            for task in _tasks_of(footer):
                columns += task.names
            leaves = [at for at, path in enumerate(file.reader.column_paths) if path[0] in columns]
            rows = file.reader.read_all(leaves, use_threads=False)
            yield name, rows.replace_schema_metadata(), footer


def _tasks_of(footer: dict[str, Any]) -> list[AnswerColumns]:
    return [AnswerColumns(**task) for task in footer.get("tasks", [{}])]
