"""One Parquet file of the input, as a `RowFile`."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.parquet.reading import conform, open_parquet
from mmbatch.jobs.sources.parquet.timestamps import FarTimestamps
from mmbatch.jobs.sources.rows import RowGroup


@dataclass(frozen=True)
class ParquetRowFile:
    file: InputFile
    schema: pa.Schema  # of the whole input
    partitions: dict[str, pa.Scalar]
    far_timestamps: FarTimestamps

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
        schema = pa.schema([self.schema.field(name) for name in names])
        for batch in self.far_timestamps.read(self.file, names, first_group):
            yield conform(batch, schema, self.partitions, self.file)
