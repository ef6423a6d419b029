"""Reads a folder of media files as a table, with a row for each."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from mmbatch.jobs.sources.features import MEDIA_STRUCT, media_feature, with_features
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import Record, Rows, batches_of
from mmbatch.jobs.spec.locations import Location
from mmbatch.pipeline.media.sniff import MODALITIES, modality_of_name, modality_of_start

COLUMNS = ("path", *MODALITIES)
logger = logging.getLogger("mmbatch")


def media_files(files: list[InputFile]) -> list[tuple[InputFile, str]]:
    """Each with its modality: by its extension, or else by its first bytes."""
    known = ((file, modality_of_name(file.name.name) or _sniffed(file)) for file in files)
    return [(file, modality) for file, modality in known if modality]


def open_folder(
    media: list[tuple[InputFile, str]], listed: int, folder: Location, wanted: Sequence[str]
) -> Rows:
    """Only files that the job can use become rows: any other would be asked about unseen."""
    if "audio" in wanted and "video" not in wanted:  # WebM and MP4 hold recordings too
        media = [(file, "audio" if kind == "video" else kind) for file, kind in media]
    present = {kind for _, kind in media}
    named = [kind for kind in MODALITIES if kind in wanted]
    kinds = named if present.intersection(named) or not present else sorted(present)
    media = [(file, kind) for file, kind in media if kind in kinds]
    if skipped := listed - len(media):
        logger.warning("Left out %d files that hold no %s.", skipped, " or ".join(kinds))
    schema = pa.schema({"path": pa.string()} | dict.fromkeys(kinds, MEDIA_STRUCT))
    schema = with_features(schema, {kind: media_feature(kind) for kind in kinds})

    def records() -> Iterator[Record]:
        for file, kind in media:
            name = os.fsencode(file.name).decode(errors="replace")
            yield {"path": name, kind: {"path": _address(file, folder)}}, 0

    return Rows(schema, lambda names: batches_of(records(), schema, names), folder)


def _sniffed(file: InputFile) -> str | None:
    # UTF-16 text begins like an MP3 frame.
    is_text = file.suffix in (".txt", ".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson")
    return None if is_text else modality_of_start(file.start(32))


def _address(file: InputFile, folder: Location) -> str:
    if file.filesystem:
        return f"{folder}/{file.name}"
    is_text = os.fsencode(file.path).decode(errors="replace") == file.path
    return file.path if is_text else Path(file.path).as_uri()
