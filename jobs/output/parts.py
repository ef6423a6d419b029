"""The format of one output part: its columns, and the record in its footer."""

import binascii
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mmbatch.jobs.output.answer_columns import (
    LATER_FIELDS,
    OUTCOME_TYPES,
    AnswerColumns,
    outcome_arrays,
)
from mmbatch.jobs.output.answer_table import AnsweredRows
from mmbatch.jobs.output.files import FOOTER_KEY
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.row_columns import WHOLE_ROWS, RowColumns
from mmbatch.jobs.sources.features import features_of, with_features
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.keys import HASH_BYTES, hash_fields
from mmbatch.pipeline.request import Answer, RequestHash

OUTPUT_VERSION = 5
PLAIN = (AnswerColumns(),)
"""One text answer. Such parts are written in format 1, which earlier releases read too."""


@dataclass(frozen=True)
class Footer:
    settings: dict[str, Any]  # what shaped the answers
    kept: str  # a digest of the kept columns
    answers: bool  # whether it has any: failed rows get parts of their own, for a later run to drop
    tasks: tuple[AnswerColumns, ...] = PLAIN
    earlier_max_tokens: Sequence[int] = ()  # lower ones, under which some answers were given
    rows: RowColumns = WHOLE_ROWS

    def to_json(self) -> str:
        record: dict[str, Any] = {
            "settings": self.settings,
            "kept": self.kept,
            "answers": self.answers,
        }
        version = 1
        if self.tasks != PLAIN:
            record["tasks"] = [task.to_record() for task in self.tasks]
            version = 3 if any(task.reasoning for task in self.tasks) else 2
        if self.earlier_max_tokens:
            record["earlier_max_tokens"] = list(self.earlier_max_tokens)
            version = 4
        if self.rows.excerpts:
            record["excerpts"] = self.rows.excerpts
        has_later = any(getattr(task, name) for task in self.tasks for name in LATER_FIELDS)
        if self.rows.excerpts or has_later:
            version = 5
        return json.dumps(record | {"version": version})


class Outcomes(NamedTuple):
    """A part without its answers. All but `row_keys` have an entry for each row and task."""

    row_keys: list[int]
    hashes: bytes  # of the requests, joined
    failed: np.ndarray
    cut_off: np.ndarray
    looped: np.ndarray

    def requests(self) -> list[RequestHash]:
        starts = range(0, len(self.hashes), HASH_BYTES)
        return [RequestHash(self.hashes[start : start + HASH_BYTES]) for start in starts]


def own_columns(tasks: Sequence[AnswerColumns], rows: RowColumns = WHOLE_ROWS) -> list[str]:
    """Refuses tasks whose columns would collide."""
    names = rows.names + _task_columns(tasks)
    if tasks[0].task:  # named tasks also get the outcome of the whole row
        names.extend(OUTCOME_TYPES)
    for name in names:
        if names.count(name) > 1:
            raise JobError(f"The output would have two columns named '{name}'. Rename that task.")
    return names


def answer_table(
    rows: AnsweredRows, tasks: Sequence[AnswerColumns], row_columns: RowColumns = WHOLE_ROWS
) -> pa.Table:
    """All of a part's columns but the kept ones."""
    columns = row_columns.arrays(rows.row_keys, rows.excerpts)
    for number, task in enumerate(tasks):
        own = slice(number, None, len(tasks))
        columns |= task.arrays(rows.requests[own], rows.answers[own])
    if tasks[0].task:
        each_row = [rows.positions_of(row) for row in range(len(rows))]
        hashes = [hash_fields(*rows.requests[positions]) for positions in each_row]
        outcomes = [_row_outcome(rows.answers[positions], tasks) for positions in each_row]
        columns |= outcome_arrays(hashes, outcomes)
    return pa.table(columns)


def write_part(stream: BinaryIO, answers: pa.Table, kept: pa.Table, footer: Footer) -> None:
    """`answers` has the columns of `answer_table`."""
    columns = {name: answers[name] for name in footer.rows.names}
    input_features = features_of(kept.schema)
    features = {}
    reserved = own_columns(footer.tasks, footer.rows)
    for name, output_name in kept_names(kept.column_names, reserved).items():
        columns[output_name] = kept[name]
        if name in input_features:
            features[output_name] = input_features[name]
    columns |= dict(zip(answers.column_names, answers.columns, strict=True))
    table = pa.table(columns)
    # An extension type that this process doesn't know, such as pandas' Period, lives in metadata.
    for index, field in enumerate(kept.schema, len(footer.rows.names)):
        if b"ARROW:extension:name" in (field.metadata or {}):
            tagged = table.field(index).with_metadata(field.metadata)
            table = table.set_column(index, tagged, table.column(index))
    table = table.replace_schema_metadata(with_features(table.schema, features).metadata)
    with pq.ParquetWriter(stream, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({FOOTER_KEY: footer.to_json()})


@dataclass(frozen=True)
class StoredPart:
    footer: Footer
    file: pq.ParquetFile

    @property
    def size(self) -> int:
        """In bytes, before compression."""
        groups = map(self.file.metadata.row_group, range(self.file.num_row_groups))
        return sum(group.total_byte_size for group in groups)

    def columns(self, names: list[str]) -> pa.Table:
        return self.file.reader.read_all(_leaves(self.file, names), use_threads=False)

    def outcomes(self) -> Outcomes:
        hash_names = [task.outcome("request_hash") for task in self.footer.tasks]
        reason_names = [task.outcome("finish_reason") for task in self.footer.tasks]
        table = self.columns([*self.footer.rows.key_names, *hash_names, *reason_names])

        def ended_by(reason: str) -> np.ndarray:
            by_task = [_booleans(pc.starts_with(table[name], reason)) for name in reason_names]
            return np.column_stack(by_task).ravel()

        hashes = np.column_stack([_hashes(table[name]) for name in hash_names]).tobytes()
        row_keys = self.footer.rows.keys_in(table)
        return Outcomes(
            row_keys, hashes, ended_by("error"), ended_by("length"), ended_by("repetition")
        )

    def counts(self, name: str) -> np.ndarray:
        """Such as `output_tokens`, for each row and task."""
        names = [task.outcome(name) for task in self.footer.tasks]
        table = self.columns(names)
        return np.column_stack([table[name].to_pylist() for name in names]).ravel()

    def answers_at(self, positions: Sequence[int]) -> list[tuple[RequestHash, Answer]]:
        """A position is one in `outcomes`."""
        if not positions:
            return []
        tasks = self.footer.tasks
        table = self.columns(_task_columns(tasks))
        found: dict[int, tuple[RequestHash, Answer]] = {}
        for number, task in enumerate(tasks):
            own = [position for position in positions if position % len(tasks) == number]
            rows = pa.array([position // len(tasks) for position in own], pa.int64())
            found.update(zip(own, task.read(table.select(task.names).take(rows)), strict=True))
        return [found[position] for position in positions]

    def kept(self, input_names: list[str]) -> dict[str, pa.ChunkedArray]:
        """Those of the input's columns that the part has, by their names in the input."""
        output_names = kept_names(input_names, own_columns(self.footer.tasks, self.footer.rows))
        table = self.columns(list(output_names.values()))
        return {
            name: table[output_name]
            for name, output_name in output_names.items()
            if output_name in table.column_names
        }


@contextmanager
def stored_part(folder: OutputFiles, name: str) -> Iterator[StoredPart]:
    try:
        with folder.open(name) as stream, pq.ParquetFile(stream) as file:
            record = json.loads((file.metadata.metadata or {})[FOOTER_KEY])
            version = record.pop("version")
            if version > OUTPUT_VERSION:
                raise JobError(f"A newer mmbatch wrote {folder.shown} (format {version}). Upgrade.")
            tasks = tuple(AnswerColumns(**task) for task in record.pop("tasks", [{}]))
            rows = RowColumns(record.pop("excerpts", None))
            yield StoredPart(Footer(**record, tasks=tasks, rows=rows), file)
    except JobError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"{folder.shown}/{name} can't be read as a part that mmbatch wrote "
            f"({cause_of(error)}). If it is damaged, move it away: its rows will be answered again."
        ) from error


def has_vanished(error: JobError) -> bool:
    """Whether `stored_part` failed because another run has removed the file."""
    return isinstance(error.__cause__, FileNotFoundError)


def batches_of_part(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    leaves = _leaves(file, names)
    yield from file.reader.iter_batches(4096, range(file.num_row_groups), leaves, use_threads=False)


def schema_of_parts(
    kept: pa.Table, tasks: tuple[AnswerColumns, ...], rows: RowColumns
) -> pa.Schema:
    """As a reader gets it, which is not quite as it is written. `kept` has no rows."""
    stream = io.BytesIO()
    write_part(
        stream,
        answer_table(AnsweredRows(len(tasks)), tasks, rows),
        kept,
        Footer({}, kept="", answers=False, tasks=tasks, rows=rows),
    )
    return pq.read_schema(stream)


def _leaves(file: pq.ParquetFile, names: list[str]) -> list[int]:
    """Columns are chosen so, because to pyarrow a dot in a name would mean a nested field."""
    return [index for index, path in enumerate(file.reader.column_paths) if path[0] in names]


def _booleans(column: pa.ChunkedArray) -> np.ndarray:
    """Not by `to_numpy`, which imports pandas."""
    chunks = [np.from_dlpack(chunk) for chunk in column.cast(pa.uint8()).chunks]
    return np.concatenate([np.empty(0, np.uint8), *chunks]).astype(bool)


def _hashes(column: pa.ChunkedArray) -> np.ndarray:
    """A row of bytes for each hash."""
    digits = 2 * HASH_BYTES
    pieces = []
    for chunk in column.cast(pa.binary(digits)).chunks:
        if len(chunk):
            text = chunk.buffers()[1].slice(chunk.offset * digits, len(chunk) * digits)
            pieces.append(binascii.unhexlify(text))
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(len(column), HASH_BYTES)


def _task_columns(tasks: Sequence[AnswerColumns]) -> list[str]:
    """The columns that hold the rows' requests and answers."""
    names = []
    for task in tasks:
        names.extend(task.names)
    return names


def kept_names(names: list[str], reserved: list[str]) -> dict[str, str]:
    """Each kept column's name in the output. A reserved one gets `input_` until it is free."""
    taken = {*names, *reserved}
    output_names = {}
    for name in names:
        output_name = name
        if name in reserved:
            while output_name in taken:
                output_name = f"input_{output_name}"
            taken.add(output_name)
        output_names[name] = output_name
    return output_names


def _row_outcome(answers: list[Answer], tasks: Sequence[AnswerColumns]) -> Answer:
    """How a row of several tasks went as a whole."""
    reasons = {answer.finish_reason for answer in answers}
    if "error" in reasons:
        finish_reason = "error"
    elif "repetition" in reasons:
        finish_reason = "repetition"
    elif "length" in reasons:
        finish_reason = "length"
    elif reasons == {"skipped"}:
        finish_reason = "skipped"
    else:
        finish_reason = "stop"
    first_error = None
    for task, answer in zip(tasks, answers, strict=True):
        if answer.error:
            first_error = f"task '{task.task}', {answer.error}"
            break
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    output_tokens = sum(answer.output_tokens for answer in answers)
    return Answer(None, finish_reason, prompt_tokens, output_tokens, first_error)
