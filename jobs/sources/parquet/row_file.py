"""One Parquet file of the input, which any process that reaches it can read from any row."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.parquet.reading import conform, open_parquet
from mmbatch.jobs.sources.parquet.timestamps import FarTimestamps


class RowGroup(NamedTuple):
    start: int  # its first row in the file
    stop: int
    size: int  # of the columns asked for, without compression


@dataclass(frozen=True)
class RowFile:
    file: InputFile
    schema: pa.Schema  # of the whole input
    partitions: dict[str, pa.Scalar]
    far_timestamps: FarTimestamps

    @property
    def address(self) -> str:
        if self.file.filesystem:
            return str(self.file.filesystem.unstrip_protocol(self.file.path))
        return os.path.abspath(self.file.path)

    def row_groups(self, names: list[str]) -> list[RowGroup]:
        with open_parquet(self.file) as parquet:
            paths = parquet.reader.column_paths
            leaves = [number for number, path in enumerate(paths) if path[0] in names]
            groups = []
            start = 0
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
                groups.append(RowGroup(start, start + group.num_rows, size))
                start += group.num_rows
        return groups

    def read(self, names: list[str], first_group: int = 0) -> Iterator[pa.RecordBatch]:
        """These columns, from that row group to the file's end."""
        schema = pa.schema([self.schema.field(name) for name in names])
        for batch in self.far_timestamps.read(self.file, names, first_group):
            yield conform(batch, schema, self.partitions, self.file)
