"""The format of one output part: its columns, and the record in its footer."""

import io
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
from mmbatch.pipeline.request import Answer, RequestHash

OUTPUT_VERSION = 3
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
        version = 3 if any(task.reasoning for task in self.tasks) else 2
        return json.dumps(record | {"tasks": tasks, "version": version})


def own_columns(tasks: Sequence[AnswerColumns]) -> list[str]:
    """Refuses tasks whose columns would collide."""
    names = _row_columns(tasks)
    if tasks[0].task:  # named tasks also get the outcome of the whole row
        names.extend(OUTCOME_TYPES)
    for name in names:
        if names.count(name) > 1:
            raise JobError(f"The output would have two columns named '{name}'. Rename that task.")
    return names


def write_part(
    stream: BinaryIO, rows: Sequence[AnsweredRow], kept: pa.Table, footer: Footer
) -> None:
    columns = {"row_index": pa.array([row.row_index for row in rows], pa.int64())}
    input_features = features_of(kept.schema)
    features = {}
    for name, output_name in _kept_names(kept.column_names, own_columns(footer.tasks)).items():
        columns[output_name] = kept[name]
        if name in input_features:
            features[output_name] = input_features[name]
    for task_index, task in enumerate(footer.tasks):
        requests = [row.requests[task_index] for row in rows]
        answers = [row.answers[task_index] for row in rows]
        columns |= task.arrays(requests, answers)
    if footer.tasks[0].task:
        hashes = [hash_fields(*row.requests) for row in rows]
        columns |= outcome_arrays(hashes, [_row_outcome(row, footer.tasks) for row in rows])
    table = pa.table(columns)
    # An extension type that this process doesn't know, such as pandas' Period, lives in metadata.
    for index, field in enumerate(kept.schema, 1):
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

    def rows(self) -> Iterator[AnsweredRow]:
        return _read_rows(self.file, self.footer.tasks)

    def requests(self) -> set[RequestHash]:
        names = [task.outcome("request_hash") for task in self.footer.tasks]
        requests: set[str] = set()
        for batch in batches_of_part(self.file, names):
            for column in batch.columns:
                requests.update(column.to_pylist())
        return {RequestHash(bytes.fromhex(request)) for request in requests}

    def kept(self, input_names: list[str]) -> dict[str, pa.ChunkedArray]:
        """Those of the input's columns that the part has, by their names in the input."""
        output_names = _kept_names(input_names, own_columns(self.footer.tasks))
        leaves = _leaves(self.file, list(output_names.values()))
        table = self.file.reader.read_all(leaves, use_threads=False)
        return {
            name: table[output_name]
            for name, output_name in output_names.items()
            if output_name in table.column_names
        }


@contextmanager
def open_part(folder: OutputFiles, name: str) -> Iterator[tuple[Footer, Iterator[AnsweredRow]]]:
    with stored_part(folder, name) as part:
        yield part.footer, part.rows()


@contextmanager
def stored_part(folder: OutputFiles, name: str) -> Iterator[StoredPart]:
    try:
        with folder.open(name) as stream, pq.ParquetFile(stream) as file:
            record = json.loads((file.metadata.metadata or {})[FOOTER_KEY])
            version = record.pop("version")
            if version > OUTPUT_VERSION:
                raise JobError(f"A newer mmbatch wrote {folder.shown} (format {version}). Upgrade.")
            tasks = tuple(AnswerColumns(**task) for task in record.pop("tasks", [{}]))
            yield StoredPart(Footer(**record, tasks=tasks), file)
    except JobError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"{folder.shown}/{name} can't be read as a part that mmbatch wrote "
            f"({cause_of(error)}). If it is damaged, move it away: its rows will be answered again."
        ) from error


def batches_of_part(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    leaves = _leaves(file, names)
    yield from file.reader.iter_batches(4096, range(file.num_row_groups), leaves, use_threads=False)


def schema_of_parts(kept: pa.Table, tasks: tuple[AnswerColumns, ...]) -> pa.Schema:
    """As a reader gets it, which is not quite as it is written. `kept` has no rows."""
    stream = io.BytesIO()
    write_part(stream, [], kept, Footer({}, kept="", answers=False, tasks=tasks))
    return pq.read_schema(stream)


def _leaves(file: pq.ParquetFile, names: list[str]) -> list[int]:
    """Columns are chosen so, because to pyarrow a dot in a name would mean a nested field."""
    return [index for index, path in enumerate(file.reader.column_paths) if path[0] in names]


def _row_columns(tasks: Sequence[AnswerColumns]) -> list[str]:
    """The columns that hold an `AnsweredRow`."""
    names = ["row_index"]
    for task in tasks:
        names.extend(task.names)
    return names


def _kept_names(names: list[str], reserved: list[str]) -> dict[str, str]:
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


def _row_outcome(row: AnsweredRow, tasks: Sequence[AnswerColumns]) -> Answer:
    """How a row of several tasks went as a whole."""
    reasons = {answer.finish_reason for answer in row.answers}
    if "error" in reasons:
        finish_reason = "error"
    elif "repetition" in reasons:
        finish_reason = "repetition"
    elif "length" in reasons:
        finish_reason = "length"
    else:
        finish_reason = "stop"
    first_error = None
    for task, answer in zip(tasks, row.answers, strict=True):
        if answer.error:
            first_error = f"task '{task.task}', {answer.error}"
            break
    prompt_tokens = sum(answer.prompt_tokens for answer in row.answers)
    output_tokens = sum(answer.output_tokens for answer in row.answers)
    return Answer(None, finish_reason, prompt_tokens, output_tokens, first_error)


def _read_rows(file: pq.ParquetFile, tasks: Sequence[AnswerColumns]) -> Iterator[AnsweredRow]:
    for batch in batches_of_part(file, _row_columns(tasks)):
        row_indices = batch["row_index"].to_pylist()
        readers = [task.read(batch) for task in tasks]
        for row_index, *pairs in zip(row_indices, *readers, strict=True):
            requests = [request for request, _ in pairs]
            answers = [answer for _, answer in pairs]
            yield AnsweredRow(row_index, requests, answers)
