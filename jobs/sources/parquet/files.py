"""Reads Parquet files as one table, though their columns may differ."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.nested import Place, change_fields, change_leaves, empty, expanded
from mmbatch.jobs.sources.parquet.reading import LEAVE_IT_OUT, open_parquet
from mmbatch.jobs.sources.parquet.row_file import ParquetRowFile
from mmbatch.jobs.sources.parquet.timestamps import FarTimestamps
from mmbatch.jobs.sources.rows import repeated_name
from mmbatch.models.errors import JobError

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _Footer(NamedTuple):
    schema: pa.Schema  # with the file's partitions
    int96_names: set[str]
    row_count: int


class ParquetFiles:
    """Columns that a file lacks are null. Hive partitions (`key=value/`) are text columns."""

    def __init__(self, files: list[InputFile]) -> None:
        self._files = files
        self._disagreements: dict[str, str] = {}  # refused only if that column is read
        footers = [_read_footer(file) for file in files]
        self.row_count = sum(footer.row_count for footer in footers)
        unified = self._unify([footer.schema for footer in footers])

        self._far_timestamps = FarTimestamps()
        for file, (schema, int96_names, _) in zip(files, footers, strict=True):
            names = []
            for field in schema:
                if field.name in int96_names or field.type != unified.field(field.name).type:
                    names.append(field.name)
            self._far_timestamps.search(file, names, unified)
        self.schema = pa.schema(map(self._far_timestamps.field_for, unified), unified.metadata)

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        for file in self.row_files(names):
            yield from file.read(names)

    def row_files(self, names: list[str]) -> Iterator[ParquetRowFile]:
        """The files in order, for reading these columns."""
        for name in names:
            if name in self._disagreements:
                raise JobError(self._disagreements[name])
        for file in self._files:
            yield ParquetRowFile(file, self.schema, _partitions(file), self._far_timestamps)

    def _unify(self, schemas: list[pa.Schema]) -> pa.Schema:
        # For each column, one field of each type, by the first file that has it.
        variants: defaultdict[str, dict[str, pa.Field]] = defaultdict(dict)
        for file, schema in zip(self._files, schemas, strict=True):
            for field in schema:
                if all(field.type != seen.type for seen in variants[field.name].values()):
                    variants[field.name][file.shown] = field

        fields = []
        for name, by_file in variants.items():
            field = _common_field(list(by_file.values()))
            if field is None:
                types = ", and ".join(f"{one.type} in {file}" for file, one in by_file.items())
                self._disagreements[name] = (
                    f"The input's files have columns that don't agree: '{name}' is {types}. "
                    f"{LEAVE_IT_OUT}"
                )
                field = pa.field(name, pa.null())
            fields.append(field.with_nullable(True) if len(schemas) > 1 else field)
        return pa.schema(fields, schemas[0].metadata)


def _read_footer(file: InputFile) -> _Footer:
    with open_parquet(file) as parquet:
        row_count = parquet.metadata.num_rows
        schema = parquet.schema_arrow
        int96_names = set()
        for leaf, path in zip(parquet.schema, parquet.reader.column_paths, strict=True):
            if leaf.physical_type == "INT96":
                int96_names.add(path[0])
    repeated = repeated_name(schema.names)
    if repeated is not None:
        raise JobError(f"{file.path} has several columns named '{repeated}'. Rename all but one.")
    for name in _partitions(file):
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
    return _Footer(schema, int96_names, row_count)


def _common_field(fields: list[pa.Field]) -> pa.Field | None:
    """Dictionaries and extension types stay if all files have them. None if no type holds all."""
    for change in (_with_long_codes, _decoded):
        changed = []
        for field in fields:
            changed.append(field.with_type(change_leaves(expanded(empty(field.type)), change).type))
        if len(changed) == 1:
            return changed[0]
        # A field that some file lacks is null there.
        schemas = [pa.schema([change_fields(field, _nullable)]) for field in changed]
        with suppress(pa.ArrowException):
            return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    return None


def _with_long_codes(leaf: pa.Array, place: Place) -> pa.Array:
    if pa.types.is_dictionary(leaf.type):
        return empty(pa.dictionary(pa.int32(), leaf.type.value_type, leaf.type.ordered))
    return leaf


def _decoded(leaf: pa.Array, place: Place) -> pa.Array:
    """Always a new array, so that an extension type gives way to its storage."""
    return empty(leaf.type.value_type if pa.types.is_dictionary(leaf.type) else leaf.type)


def _nullable(field: pa.Field) -> pa.Field:
    return field.with_nullable(True)


# Not pyarrow.dataset: unless it is told the keys beforehand, it reads `day=007` as the number 7.
def _partitions(file: InputFile) -> dict[str, pa.Scalar]:
    partitions = {}
    for folder in file.name.parent.parts:
        if "=" in folder:
            key, value = folder.split("=", 1)
            text = None if value == NULL_PARTITION else unquote(value)
            partitions[key] = pa.scalar(text, pa.string())
    return partitions
