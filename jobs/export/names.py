"""Tells which file each row is about, as a path that stays inside any folder."""

import os
import posixpath
import re
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from mmbatch.jobs.export.answers import check_column
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.output.parts import kept_names, own_columns
from mmbatch.models.errors import JobError
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, modality_of_name

SAMPLE_ROWS = 64
LONGEST_NAME = 4096


class FileNames:
    def __init__(self, rows: OrderedRows, column: str | None) -> None:
        if column is not None:
            check_column(rows, column, "--name-column")
        self.column = column or _name_column(rows)
        job = rows.report.get("job", {})
        source = job.get("input") or ""
        roots = [job.get("media_root"), source, posixpath.dirname(source)]
        self._roots = [root.rstrip("/") + "/" for root in roots if root]

    def of(self, row: dict[str, Any]) -> str | None:
        """From where the job's media paths start. None if the cell has no name."""
        name = _name_in(row[self.column])
        if name is None:
            return None
        name = re.sub(r"#t=[\d.,:npt]+$", "", name).removeprefix("file://")
        root = next((root for root in self._roots if name.startswith(root)), "")
        if "://" in name:
            url = urlsplit(name)  # without its user and query, which may be secret
            under_root = url.path.removeprefix(urlsplit(root).path)
            name = unquote(under_root if root else f"{url.hostname}/{url.path}")
        else:
            name = name.removeprefix(root)
        # As tar does, it drops the leading slash and each step upward that is left.
        steps = posixpath.normpath(name.replace("\\", "/")).split("/")
        return "/".join(step for step in steps if step not in ("", ".", "..")) or None


def stem_of(name: str) -> str:
    return os.path.splitext(name)[0] if modality_of_name(name) else name


def _name_in(cell: Any) -> str | None:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("path") or cell.get("url")
    if cell is None or isinstance(cell, list | dict | bytes):
        return None
    name = str(cell).strip()
    if len(name) > LONGEST_NAME or "\0" in name or name[:5].lower() == "data:":
        return None
    try:
        urlsplit(name)
    except ValueError:
        return None
    return name


def _name_column(rows: OrderedRows) -> str:
    """The media column itself, or a folder's `path`, or a shard's `key`, or another with names."""
    kinds = rows.report.get("columns", {})
    media = [name for name, kind in kinds.items() if kind in CELL_MODALITIES]
    cut = (rows.report.get("job", {}).get("each") or {}).get("column")
    own = own_columns(rows.footer.tasks, rows.footer.rows)
    kept: list[str] = [name for name in rows.schema.names if name not in own]
    first = list(islice(rows.rows(kept), SAMPLE_ROWS))
    for name in [*kept_names([cut] if cut else media, own).values(), "path", "key"]:
        if name in kept and (not first or any(_name_in(row[name]) for row in first)):
            return name
    for name in kept:
        is_text = rows.schema.field(name).type in (pa.string(), pa.large_string())
        if is_text and any(modality_of_name(row[name] or "") for row in first):
            return name
    raise JobError(
        "The output has no column with the files' names. Name one with --name-column, such as an "
        "id or row_index. Or add theirs to the job's `keep` and run it again: no answer is redone."
    )
