"""Reads a folder of media files as a table, with a row for each."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa

from mmbatch.jobs.sources.features import MEDIA_STRUCT, media_feature, with_features
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.media.archives import is_archive
from mmbatch.jobs.sources.media.descriptions import Descriptions
from mmbatch.jobs.sources.media.metadata import METADATA_NAMES, Metadata, key_of
from mmbatch.jobs.sources.rows import PROBLEM, Record, Rows, batches_of
from mmbatch.jobs.spec.input_settings import CsvSettings
from mmbatch.jobs.spec.locations import Location
from mmbatch.pipeline.media.sniff import (
    CELL_MODALITIES,
    DOCUMENT,
    modality_of_name,
    modality_of_start,
)

FOLDER_COLUMNS = ("path", *CELL_MODALITIES)
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson")

logger = logging.getLogger("mmbatch")


class MediaFile(NamedTuple):
    file: InputFile
    modality: str


def find_media(files: list[InputFile]) -> list[MediaFile]:
    """A file's modality is told by its extension, or else by its first bytes."""
    media = []
    for file in files:
        modality = modality_of_name(file.name.name)
        # UTF-16 begins like an MP3 frame, and a tar with whatever its first file is named.
        if not modality and file.suffix not in _TEXT_SUFFIXES and not is_archive(file):
            modality = modality_of_start(file.start(32))
        if modality:
            media.append(MediaFile(file, modality))
    return media


def glob_for(media: list[MediaFile]) -> str:
    """A pattern that matches these files by their extensions, and no Parquet."""
    extensions = sorted({file.name.suffix[1:] for file, _ in media})
    if len(extensions) == 1:
        return f"**/*.{extensions[0]}"
    # A glob has no alternatives but those of one character.
    firsts = "".join(sorted({extension[0] for extension in extensions}))
    lasts = "".join(sorted({extension[-1] for extension in extensions}))
    return f"**/*.[{firsts}]*[{lasts}]"


def as_wanted(media: list[MediaFile], wanted: Sequence[str]) -> list[MediaFile]:
    """Each with the modality under which the job takes it."""
    return [MediaFile(file, _modality_for(file, modality, wanted)) for file, modality in media]


def open_folder(
    media: list[MediaFile],
    files: list[InputFile],
    folder: Location,
    wanted: Sequence[str],
    csv: CsvSettings,
) -> Rows:
    """Only files that the job can use become rows: any other would be asked about unseen."""
    media = as_wanted(media, wanted)
    modalities = _choose_modalities(media, wanted)
    usable = [media_file for media_file in media if media_file.modality in modalities]
    further = [name for name in wanted if name not in FOLDER_COLUMNS]
    descriptions = Descriptions([file for file, _ in usable], further, csv)
    left_out = len(files) - len(usable)
    if descriptions.fields:
        left_out -= sum(map(_may_describe, files))
    if left_out:
        logger.warning("Left out %d files that hold no %s.", left_out, " or ".join(modalities))

    fields = [pa.field("path", pa.string()), *(pa.field(one, MEDIA_STRUCT) for one in modalities)]
    features = {modality: media_feature(modality) for modality in modalities}
    schema = with_features(pa.schema(fields + descriptions.fields), features)
    lost = _lines_without_file(descriptions.metadata, usable, modalities)

    def records(names: list[str]) -> Iterator[Record]:
        for file, modality in usable:
            own = {"path": file.shown, modality: {"path": _address(file, folder)}}
            for cells in descriptions.of(file, names):
                yield cells | own, sum(len(one) for one in cells.values() if isinstance(one, str))
        yield from lost

    count = None if descriptions.metadata.lines else len(usable)
    return Rows(schema, lambda names: batches_of(records(names), schema, names), folder, count)


def _modality_for(file: InputFile, modality: str, wanted: Sequence[str]) -> str:
    """WebM and MP4 hold recordings too, and scanners write TIFF."""
    if modality == "video" and "audio" in wanted and "video" not in wanted:
        return "audio"
    if file.suffix in (".tif", ".tiff") and DOCUMENT in wanted and "image" not in wanted:
        return DOCUMENT
    return modality


def _may_describe(file: InputFile) -> bool:
    return file.suffix in (".txt", ".json") or file.name.name in METADATA_NAMES


def _lines_without_file(
    metadata: Metadata, usable: list[MediaFile], modalities: list[str]
) -> list[Record]:
    """Failed rows. A line about a file that the job only leaves out makes none."""
    records: list[Record] = [({PROBLEM: problem}, 0) for problem in metadata.problems]
    listed = {key_of(file.shown) for file, _ in usable} if metadata.lines else set()
    for name, lines in metadata.lines.items():
        is_wanted = modality_of_name(name) in (None, *modalities)
        if (
            name not in listed
            and is_wanted
            and not usable[0].file.other(PurePosixPath(name)).exists()
        ):
            problem = f"the metadata names {name[:200]!r}, and there is no such file"
            records += [(line | {"path": name, PROBLEM: problem}, 0) for line in lines]
    return records


def _choose_modalities(media: list[MediaFile], wanted: Sequence[str]) -> list[str]:
    """Those that the job names. If the folder has only others, these, for an error to list."""
    named = [modality for modality in CELL_MODALITIES if modality in wanted]
    present = {media_file.modality for media_file in media}
    if present and present.isdisjoint(named):
        return sorted(present - {DOCUMENT}) or [DOCUMENT]
    return named


def _address(file: InputFile, folder: Location) -> str:
    if file.filesystem:
        return f"{folder}/{file.name}"
    is_utf8 = os.fsencode(file.path).decode(errors="replace") == file.path
    if is_utf8:
        return file.path
    return Path(file.path).as_uri()  # an Arrow string can't hold the path itself
