"""The format of one output part: its columns, and the record in its footer."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.ledger import AnsweredRow
from mmbatch.jobs.output_folder import OutputFolder
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.request import Answer, RequestHash

OUTPUT_VERSION = 1
FOOTER_KEY = b"mmbatch"
ANSWER_FIELDS = pa.schema(
    {
        "response": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "output_tokens": pa.int64(),
        "error": pa.string(),
    }
)
OWN_COLUMNS = ("row_index", *ANSWER_FIELDS.names, "request_hash")


@dataclass(frozen=True)
class Footer:
    settings: dict[str, Any]  # what shaped the answers
    kept: str  # a digest of the kept columns
    answers: bool  # whether it has any: failed rows get parts of their own, for a later run to drop
    version: int = OUTPUT_VERSION


def write_part(
    stream: BinaryIO, rows: Sequence[AnsweredRow], kept: pa.Table, footer: Footer
) -> None:
    columns = {"row_index": pa.array([row[0] for row in rows], pa.int64())}
    for name in kept.column_names:
        unique = name
        while unique in OWN_COLUMNS or (
            unique != name and unique in [*kept.column_names, *columns]
        ):
            unique = f"input_{unique}"
        columns[unique] = kept[name]
    for field in ANSWER_FIELDS:
        columns[field.name] = pa.array([getattr(row[2], field.name) for row in rows], field.type)
    columns["request_hash"] = pa.array([row[1].hex() for row in rows], pa.string())
    table = pa.table(columns)
    with pq.ParquetWriter(stream, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(asdict(footer))})


@contextmanager
def open_part(folder: OutputFolder, name: str) -> Iterator[tuple[Footer, Iterator[AnsweredRow]]]:
    try:
        with folder.open(name) as stream, pq.ParquetFile(stream) as file:
            record = json.loads((file.metadata.metadata or {})[FOOTER_KEY])
            if record["version"] > OUTPUT_VERSION:
                raise JobError(
                    f"A newer mmbatch wrote {folder.shown} (format {record['version']}). Upgrade."
                )
            yield Footer(**record), _rows(file)
    except JobError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"{folder.shown}/{name} can't be read as a part that mmbatch wrote "
            f"({cause_of(error)}). If it is damaged, move it away: its rows will be answered again."
        ) from error


def _rows(file: pq.ParquetFile) -> Iterator[AnsweredRow]:
    for batch in file.iter_batches(8192, columns=list(OWN_COLUMNS), use_threads=False):
        columns = (batch[name].to_pylist() for name in OWN_COLUMNS)
        for row_index, *answer, request in zip(*columns, strict=True):
            yield row_index, RequestHash(bytes.fromhex(request)), Answer(*answer)
