"""Reads a Delta table by its log: the files that are still in it, without their deleted rows.

`deltalake` reads the log. The rows are read here, as its own scan keeps no order.
"""

import logging
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.nested import change_fields
from mmbatch.jobs.sources.parquet.reading import conform, read_file
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, cause_of

READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
"""Those that change nothing in how rows are read, or that are honoured here."""
PHYSICAL_NAME = b"delta.columnMapping.physicalName"
EXPORT_IT = "Export its rows as plain Parquet, and name that as the input."

logger = logging.getLogger("mmbatch")


class _DataFile(NamedTuple):
    file: InputFile
    partitions: dict[str, pa.Scalar]
    is_kept: pa.Array | None  # for each row; it may end before the file does


class DeltaFiles:
    def __init__(self, root: str, filesystem: Any, chosen: Collection[str] | None = None) -> None:
        """`chosen` are the files that a subfolder or a glob gave, by their paths from `root`."""
        self._root = root
        self._filesystem = filesystem
        self._address = filesystem.unstrip_protocol(root) if filesystem else root
        self._shown = without_secrets(self._address)
        try:
            import deltalake
        except ImportError:
            raise JobError(
                f"{self._shown} is a Delta table, whose files also hold deleted rows. To read it "
                "by its log, install mmbatch's extra `delta` (pip install deltalake)."
            ) from None
        try:
            table = deltalake.DeltaTable(self._address)
            self._is_mapped = self._check_protocol(table)
            self._logged_schema = pa.schema(table.schema().to_arrow())
            self._files = self._live_files(table)
        except JobError:
            raise
        except Exception as error:  # the library has many errors, and so has each object store
            cause = without_secrets(cause_of(error))[:400]
            raise JobError(f"The Delta table {self._shown} can't be read. {cause}") from error
        self.schema = pa.schema([change_fields(field, _plain) for field in self._logged_schema])
        if chosen is not None:
            self._choose(chosen)

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in names])
        fields = [change_fields(self._logged_schema.field(name), self._stored) for name in names]
        stored_names = dict(zip(names, (field.name for field in fields), strict=True))
        stored_schema = pa.schema(fields)
        for file, partitions, is_kept in self._files:
            values = {stored_names[name]: partitions[name] for name in names if name in partitions}
            in_file = [name for name in stored_schema.names if name not in values]
            first_row = 0
            for batch in read_file(file, in_file, int96_unit="us"):  # Delta's own unit
                stored = conform(batch, stored_schema, values, file)
                if is_kept is not None:
                    mask = is_kept.slice(min(first_row, len(is_kept)), len(batch))
                    rest = pa.repeat(True, len(batch) - len(mask))
                    stored = stored.filter(pa.concat_arrays([mask, rest]))
                first_row += len(batch)
                if len(stored):
                    yield pa.record_batch(
                        list(map(pa.Array.view, stored.columns, schema.types)), schema
                    )

    def _check_protocol(self, table: Any) -> bool:
        """Whether the files name their columns otherwise than the table does."""
        protocol = table.protocol()
        unknown = sorted(set(protocol.reader_features or ()) - READER_FEATURES)
        if protocol.min_reader_version > 3:
            unknown.append(f"reader version {protocol.min_reader_version}")
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        if mapping not in ("none", "name"):
            unknown.append(f"column mapping by {mapping}")
        if unknown:
            raise JobError(
                f"The Delta table {self._shown} uses {', '.join(unknown)}, which mmbatch can't "
                f"read. {EXPORT_IT}"
            )
        return bool(mapping == "name")

    def _live_files(self, table: Any) -> list[_DataFile]:
        """In name order, like any folder's."""
        masks = {}
        root_uri = unquote(table.table_uri).rstrip("/") + "/"
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for uri, mask in zip(batch["filepath"], batch["selection_vector"], strict=True):
                masks[unquote(uri.as_py()).removeprefix(root_uri)] = mask.values

        actions = pa.table(table.get_add_actions())
        files = []
        for index, path in enumerate(actions["path"].to_pylist()):
            name = PurePosixPath(unquote(path))
            if urlsplit(path).scheme or name.is_absolute() or ".." in name.parts:
                raise JobError(
                    f"The Delta table {self._shown} has files outside its folder, as a shallow "
                    f"clone does. {EXPORT_IT}"
                )
            partitions = {}
            if "partition" in actions.column_names:
                partitions = dict(actions["partition"][index].items())
            file = InputFile(f"{self._root}/{name}", name, self._filesystem)
            files.append(_DataFile(file, partitions, masks.pop(str(name), None)))
        if masks:
            raise JobError(
                f"The Delta table {self._shown} has deleted rows in {min(masks)}, which is not "
                f"among its files. {EXPORT_IT}"
            )
        return sorted(files, key=lambda data: data.file.name.parts)

    def _choose(self, chosen: Collection[str]) -> None:
        self._files = [data for data in self._files if str(data.file.name) in chosen]
        if not self._files:
            raise JobError(
                f"The input lies in the Delta table {self._shown}, but none of its files is part "
                "of that table now. Name the table's folder, or move the files out of it."
            )
        left_out = len(chosen) - len(self._files)
        if left_out:
            logger.warning("Left out %d files that the Delta table's log doesn't list.", left_out)

    def _stored(self, field: pa.Field) -> pa.Field:
        """As the files have it."""
        metadata = field.metadata or {}
        if self._is_mapped and PHYSICAL_NAME in metadata:
            return pa.field(metadata[PHYSICAL_NAME].decode(), field.type)
        return _plain(field)


def _plain(field: pa.Field) -> pa.Field:
    return pa.field(field.name, field.type)
