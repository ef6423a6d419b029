"""Reads an output's rows in the input's order, in bounded memory.

Each part is in order, but any two may overlap. So their batches are copied to a temporary file,
and then merged by their first rows. That copy also holds still while a run replaces parts.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.parts import Footer, has_vanished, stored_part
from mmbatch.jobs.report.stored import read_report
from mmbatch.jobs.spec.locations import Location
from mmbatch.models.errors import JobError

BATCH_ROWS = 1024
BATCH_BYTES = 1 << 20
TRIES = 3  # to read all parts while a run removes some
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class _Batch(NamedTuple):
    first_key: int
    offset: int  # in the temporary file
    size: int


class OrderedRows:
    footer: Footer
    schema: pa.Schema

    def __init__(self, output: Location) -> None:
        self._folder = OutputFiles(output)
        self.report: dict[str, Any] = {}  # a copy of an output may lack it
        with suppress(JobError):
            self.report = read_report(self._folder)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._batches: list[_Batch] = []
        try:
            self._copy_parts()
        except BaseException:
            self.close()
            raise

    def tables(self) -> Iterator[pa.Table]:
        """It may be called many times."""
        columns = self.footer.rows
        waiting: list[pa.Table] = []
        fresh_bytes = 0  # that have come since the last sort
        for number, batch in enumerate(self._batches):
            self._file.seek(batch.offset)
            waiting.append(pa.ipc.open_stream(self._file.read(batch.size)).read_all())
            fresh_bytes += waiting[-1].nbytes
            is_last = number + 1 == len(self._batches)
            if not is_last and fresh_bytes < max(8 * BATCH_BYTES, 2 * waiting[0].nbytes):
                continue
            rows = columns.in_order(pa.concat_tables(waiting))
            ready = len(rows)
            if not is_last:
                ready = bisect_left(columns.keys_in(rows), self._batches[number + 1].first_key)
            if ready:
                yield rows.slice(0, ready)
            waiting = [rows.slice(ready)]
            fresh_bytes = 0

    def rows(self, names: list[str]) -> Iterator[dict[str, Any]]:
        """These columns of each."""
        for table in self.tables():
            for batch in table.select(list(dict.fromkeys(names))).to_batches(BATCH_ROWS):
                yield from batch.to_pylist()

    def close(self) -> None:
        self._file.close()

    def _copy_parts(self) -> None:
        for tries_left in reversed(range(TRIES)):
            parts = self._folder.parts()
            if not parts:
                raise JobError(f"{self._folder.shown} holds no rows that mmbatch wrote.")
            self._batches = []
            try:
                for number, part in enumerate(parts):
                    self._copy_part(part, is_first=number == 0)
                break
            except JobError as error:
                if not (tries_left and has_vanished(error)):
                    raise
        self._batches.sort()

    def _copy_part(self, name: str, *, is_first: bool) -> None:
        with stored_part(self._folder, name) as part:
            if is_first:
                self.footer, self.schema = part.footer, part.file.schema_arrow
            if not self.schema.equals(part.file.schema_arrow):
                raise JobError(
                    f"The parts of {self._folder.shown} differ in their columns, because a run has "
                    "not finished a change of the job. Let it finish, or run it again."
                )
            fitting = BATCH_BYTES * part.file.metadata.num_rows // max(part.size, 1)
            for batch in part.file.iter_batches(
                max(1, min(BATCH_ROWS, fitting)), use_threads=False
            ):
                offset = self._file.tell()
                with pa.ipc.new_stream(self._file, self.schema, options=_COMPRESSED) as writer:
                    writer.write(batch)
                (first_key,) = self.footer.rows.keys_in(batch.slice(0, 1))
                self._batches.append(_Batch(first_key, offset, self._file.tell() - offset))
