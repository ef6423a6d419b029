"""Recognises tables that keep a log. Their folders hold stale files beside the current ones."""

import logging
import os
from pathlib import PurePosixPath
from typing import Any

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.parquet.delta import EXPORT_IT, DeltaFiles
from mmbatch.jobs.sources.parquet.files import ParquetFiles
from mmbatch.jobs.sources.rows import TableFiles
from mmbatch.jobs.spec.locations import is_url, open_url, without_secrets
from mmbatch.models.errors import JobError

DELTA = "a Delta table"
SPARK_STREAM = "a Spark stream's output"
LOGS = {
    DELTA: ("_delta_log", (".json", ".parquet")),  # first: it may keep the others' logs too
    "an Iceberg table": ("metadata", (".metadata.json", ".metadata.json.gz")),
    "a Hudi table": (".hoodie", ("hoodie.properties",)),
    "a Paimon table": ("snapshot", ("/LATEST", "/EARLIEST")),
    "a Lance dataset": ("_versions", (".manifest",)),
    SPARK_STREAM: ("_spark_metadata", ("/0", ".compact")),
}
"""The folder of each kind's log, and how the path of some file in it ends."""

logger = logging.getLogger("mmbatch")


def open_logged_table(source: str) -> DeltaFiles | None:
    """None unless `source` is the very folder of such a table."""
    filesystem, root = open_url(source) if is_url(source) else (None, os.path.realpath(source))
    kind = _kind_of(root, filesystem)
    if kind in (None, SPARK_STREAM):
        return None
    _refuse_unless_delta(kind, root)
    return DeltaFiles(root, filesystem)


def open_parquet_files(files: list[InputFile]) -> TableFiles:
    """By the log of the table that they lie in, if any. A file that is named alone is just read."""
    if files[0].named_alone:
        return ParquetFiles(files)
    if any(file.name.name.startswith("ducklake-") for file in files):
        _refuse_unless_delta("a DuckLake table", os.path.dirname(files[0].path))

    filesystem = files[0].filesystem
    paths = [_real_path(file) for file in files]
    for root in _folders_above(paths):
        kind = _kind_of(str(root), filesystem)
        if kind == SPARK_STREAM:
            logger.warning(
                "%s is %s. All its files are read, also any that a failed batch left.", root, kind
            )
        elif kind:
            _refuse_unless_delta(kind, str(root))
            if not all(path.is_relative_to(root) for path in paths):
                raise JobError(
                    f"The input holds the Delta table {root} and other Parquet files. A Delta "
                    "table is read by itself: name its folder, or choose the others with a glob."
                )
            chosen = {str(path.relative_to(root)) for path in paths}
            return DeltaFiles(str(root), filesystem, chosen)
    return ParquetFiles(files)


def _refuse_unless_delta(kind: str | None, root: str) -> None:
    if kind != DELTA:
        raise JobError(
            f"{without_secrets(root)} is {kind}, which mmbatch can't read: its files also hold "
            f"deleted and replaced rows. {EXPORT_IT}"
        )


def _real_path(file: InputFile) -> PurePosixPath:
    if file.filesystem:
        return PurePosixPath(file.path)
    folder, name = os.path.split(file.path)
    return PurePosixPath(os.path.realpath(folder), name)


def _folders_above(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """From the top down. Partitions are many, and hold no log."""
    folders = {folder for path in paths for folder in path.parents}
    return sorted(folder for folder in folders if folder.name and "=" not in folder.name)


def _kind_of(folder: str, filesystem: Any) -> str | None:
    for kind, (log, endings) in LOGS.items():
        if any(path.endswith(endings) for path in _paths_in(f"{folder}/{log}", filesystem)):
            return kind
    return None


def _paths_in(folder: str, filesystem: Any) -> list[str]:
    """None where there is no such folder, or the user may not look, as above a bucket's prefix."""
    try:
        if filesystem:
            return list(filesystem.ls(folder, detail=False))
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []
