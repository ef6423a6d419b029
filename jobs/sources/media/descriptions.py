"""A media folder's further columns. Each is there only where the job names it."""

import logging
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.media.metadata import Metadata, key_of
from mmbatch.jobs.sources.media.sidecars import MOST_BYTES, json_fields, sidecar_text
from mmbatch.jobs.sources.rows import PROBLEM
from mmbatch.jobs.spec.input_settings import CsvSettings
from mmbatch.models.errors import RowError, cause_of

SIDECARS = ("txt", "json")
SAMPLE_FILES = 100  # whose JSON sidecars show which fields there are
logger = logging.getLogger("mmbatch")


class Descriptions:
    """A name is looked for in the metadata, then among ours, then in the JSON sidecars."""

    def __init__(self, media: list[InputFile], wanted: Sequence[str], csv: CsvSettings) -> None:
        self.metadata = Metadata(media, wanted, csv)
        others = [name for name in wanted if name not in self.metadata.schema.names]
        self._own = [name for name in others if name in ("folder", *SIDECARS)]
        self._fields = [name for name in others if name not in self._own]
        if self._fields and media:
            step = max(1, len(media) // SAMPLE_FILES)
            found = {name for file in media[::step] for name in _fields_or_none(file)}
            self._fields = [name for name in self._fields if name in found]
        texts = [pa.field(name, pa.string()) for name in self._own + self._fields]
        self.fields = [*self.metadata.schema, *texts]
        self._has_warned: set[str] = set()

    def of(self, file: InputFile, names: list[str]) -> list[dict[str, Any]]:
        """These columns. The file has a row for each of its lines in the metadata, or else one."""
        cells: dict[str, Any] = {}
        if "folder" in self._own:
            cells["folder"] = _folder_name(file)
        try:
            for name in set(SIDECARS).intersection(self._own, names):
                cells[name] = self._sidecar(file, name)
            if not set(self._fields).isdisjoint(names):
                text = self._sidecar(file, "json")
                fields = json_fields(text, f"the .json of {file.shown}") if text else {}
                cells |= {name: fields.get(name) for name in self._fields}
        except RowError as error:
            cells[PROBLEM] = str(error)
        lines = self.metadata.lines.get(key_of(file.shown))
        if self.metadata.schema.names and not lines:
            self._warn_once(file, "line in the metadata")
        return [cells | line for line in lines or [{}]]

    def _sidecar(self, file: InputFile, extension: str) -> str | None:
        text = _read_sidecar(file, extension)
        if text is None:
            self._warn_once(file, f".{extension} beside it")
        return text

    def _warn_once(self, file: InputFile, lacking: str) -> None:
        if lacking not in self._has_warned:
            self._has_warned.add(lacking)
            logger.warning(
                "%r has no %s, so those cells are null, as for any other such file.",
                file.shown,
                lacking,
            )


def _folder_name(file: InputFile) -> str:
    folder = PurePosixPath(file.path).parent
    return InputFile(str(folder), PurePosixPath(folder.name)).shown


def _read_sidecar(file: InputFile, extension: str) -> str | None:
    """Of `a.jpg`: `a.jpg.txt`, which can only be its own, or else `a.txt`."""
    for stem in (file.name.name, file.name.stem):
        for ending in (extension, extension.upper()):
            sidecar = file.other(file.name.with_name(f"{stem}.{ending}"))
            try:
                with sidecar.open() as stream:
                    return sidecar_text(stream.read(MOST_BYTES + 1), sidecar.shown)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise RowError(f"{sidecar.shown} can't be read ({cause_of(error)})") from None
    return None


def _fields_or_none(file: InputFile) -> dict[str, str | None]:
    try:
        return json_fields(_read_sidecar(file, "json") or "{}", "")
    except RowError:  # its row will say so
        return {}
