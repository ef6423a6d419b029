"""Reads a folder of media files as a table, with a row for each."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from mmbatch.jobs.sources.archives import is_archive
from mmbatch.jobs.sources.features import MEDIA_STRUCT, media_feature, with_features
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import Record, Rows, batches_of
from mmbatch.jobs.spec.locations import Location
from mmbatch.pipeline.media.sniff import MODALITIES, modality_of_name, modality_of_start

FOLDER_COLUMNS = ("path", *MODALITIES)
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


def open_folder(
    media: list[MediaFile], file_count: int, folder: Location, wanted: Sequence[str]
) -> Rows:
    """Only files that the job can use become rows: any other would be asked about unseen."""
    if "audio" in wanted and "video" not in wanted:
        media = [_video_as_audio(media_file) for media_file in media]
    modalities = _choose_modalities(media, wanted)
    usable = [media_file for media_file in media if media_file.modality in modalities]
    left_out = file_count - len(usable)
    if left_out:
        logger.warning("Left out %d files that hold no %s.", left_out, " or ".join(modalities))

    schema = pa.schema({"path": pa.string()} | dict.fromkeys(modalities, MEDIA_STRUCT))
    schema = with_features(schema, {modality: media_feature(modality) for modality in modalities})

    def records() -> Iterator[Record]:
        for file, modality in usable:
            yield {"path": file.shown, modality: {"path": _address(file, folder)}}, 0

    return Rows(schema, lambda names: batches_of(records(), schema, names), folder, len(usable))


def _video_as_audio(media_file: MediaFile) -> MediaFile:
    """WebM and MP4 hold recordings too."""
    if media_file.modality == "video":
        return MediaFile(media_file.file, "audio")
    return media_file


def _choose_modalities(media: list[MediaFile], wanted: Sequence[str]) -> list[str]:
    """Those that the job names. If the folder has only others, these, for an error to list."""
    named = [modality for modality in MODALITIES if modality in wanted]
    present = {media_file.modality for media_file in media}
    if present and present.isdisjoint(named):
        return sorted(present)
    return named


def _address(file: InputFile, folder: Location) -> str:
    if file.filesystem:
        return f"{folder}/{file.name}"
    is_utf8 = os.fsencode(file.path).decode(errors="replace") == file.path
    if is_utf8:
        return file.path
    return Path(file.path).as_uri()  # an Arrow string can't hold the path itself
