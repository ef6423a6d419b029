"""The format of one output part: its columns, and the record in its footer."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.output.answer_columns import OUTCOME_TYPES, AnswerColumns, outcome_arrays
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import AnsweredRow
from mmbatch.jobs.sources.features import features_of, with_features
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer

OUTPUT_VERSION = 2
FOOTER_KEY = b"mmbatch"
PLAIN = (AnswerColumns(),)
"""One text answer. Such parts are written in format 1, which earlier releases read too."""


@dataclass(frozen=True)
class Footer:
    settings: dict[str, Any]  # what shaped the answers
    kept: str  # a digest of the kept columns
    answers: bool  # whether it has any: failed rows get parts of their own, for a later run to drop
    tasks: tuple[AnswerColumns, ...] = PLAIN

    def to_json(self) -> str:
        record = {"settings": self.settings, "kept": self.kept, "answers": self.answers}
        if self.tasks == PLAIN:
            return json.dumps(record | {"version": 1})
        tasks = [task.to_record() for task in self.tasks]
        return json.dumps(record | {"tasks": tasks, "version": OUTPUT_VERSION})


def own_columns(tasks: Sequence[AnswerColumns]) -> list[str]:
    """Refuses tasks whose columns would collide."""
    names = ["row_index", *(name for task in tasks for name in task.names)]
    names += OUTCOME_TYPES if tasks[0].task else ()
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise JobError(f"The output would have two columns named '{repeated}'. Rename that task.")
    return names


def write_part(
    stream: BinaryIO, rows: Sequence[AnsweredRow], kept: pa.Table, footer: Footer
) -> None:
    columns = {"row_index": pa.array([row.row_index for row in rows], pa.int64())}
    own, given = own_columns(footer.tasks), features_of(kept.schema)
    features: dict[str, Any] = {}
    for name in kept.column_names:
        unique = name
        while unique in own or (unique != name and unique in [*kept.column_names, *columns]):
            unique = f"input_{unique}"
        columns[unique] = kept[name]
        features |= {unique: given[name]} if name in given else {}
    for place, task in enumerate(footer.tasks):
        requests = [row.requests[place] for row in rows]
        columns |= task.arrays(requests, [row.answers[place] for row in rows])
    if footer.tasks[0].task:
        hashes = [hash_fields(*row.requests) for row in rows]
        columns |= outcome_arrays(hashes, [_summed(row, footer.tasks) for row in rows])
    table = pa.table(columns)
    table = table.replace_schema_metadata(with_features(table.schema, features).metadata)
    with pq.ParquetWriter(stream, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({FOOTER_KEY: footer.to_json()})


@contextmanager
def open_part(folder: OutputFiles, name: str) -> Iterator[tuple[Footer, Iterator[AnsweredRow]]]:
    try:
        with folder.open(name) as stream, pq.ParquetFile(stream) as file:
            record = json.loads((file.metadata.metadata or {})[FOOTER_KEY])
            if (version := record.pop("version")) > OUTPUT_VERSION:
                raise JobError(f"A newer mmbatch wrote {folder.shown} (format {version}). Upgrade.")
            tasks = tuple(AnswerColumns(**task) for task in record.pop("tasks", [{}]))
            yield Footer(**record, tasks=tasks), _rows(file, tasks)
    except JobError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"{folder.shown}/{name} can't be read as a part that mmbatch wrote "
            f"({cause_of(error)}). If it is damaged, move it away: its rows will be answered again."
        ) from error


def _summed(row: AnsweredRow, tasks: Sequence[AnswerColumns]) -> Answer:
    """How a row of several tasks went as a whole."""
    reasons = {answer.finish_reason for answer in row.answers}
    named = zip(tasks, row.answers, strict=True)
    return Answer(
        None,
        next((reason for reason in ("error", "length") if reason in reasons), "stop"),
        sum(answer.prompt_tokens for answer in row.answers),
        sum(answer.output_tokens for answer in row.answers),
        next((f"task '{task.task}', {one.error}" for task, one in named if one.error), None),
    )


def batches_of_part(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    # By their leaves: to pyarrow, a dot in a task's name would mean a nested field.
    leaves = [n for n, path in enumerate(file.reader.column_paths) if path[0] in names]
    yield from file.reader.iter_batches(4096, range(file.num_row_groups), leaves, use_threads=False)


def _rows(file: pq.ParquetFile, tasks: Sequence[AnswerColumns]) -> Iterator[AnsweredRow]:
    for batch in batches_of_part(file, ["row_index", *(n for task in tasks for n in task.names)]):
        indices = batch["row_index"].to_pylist()
        for index, *pairs in zip(indices, *(task.read(batch) for task in tasks), strict=True):
            yield AnsweredRow(index, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
