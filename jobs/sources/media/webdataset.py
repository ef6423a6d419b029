"""Reads WebDataset shards: tar files in which `KEY.jpg`, `KEY.txt` and so on are one row."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources.features import MEDIA_STRUCT, media_feature, with_features
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.media.sidecars import json_fields, sidecar_text
from mmbatch.jobs.sources.media.tar_samples import Sample, is_compressed, samples_in
from mmbatch.jobs.sources.rows import BATCH_ROWS, PROBLEM, Record, RowGroup, Rows, batches_of
from mmbatch.jobs.spec.locations import Location
from mmbatch.models.errors import JobError, RowError
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, modality_of_name

FIRST_SAMPLES = 256  # that show which columns there are
MOST_SAMPLES = 100_000  # that are searched for a column which the job names, and those lack
GROUP_BYTES = 8 << 20


@dataclass(frozen=True)
class _Columns:
    schema: pa.Schema
    json_names: frozenset[str]  # fields of a sample's JSON

    def is_read(self, names: Sequence[str], extension: str) -> bool:
        if extension in names or _modality_of(extension) in names:
            return True
        if extension == "json":
            return not self.json_names.isdisjoint(names)
        return "audio" in names and _modality_of(extension) == "video"

    def record(self, sample: Sample, names: Sequence[str]) -> Record:
        cells: dict[str, Any] = {PROBLEM: sample.problem}
        for name in names:
            try:
                cells[name] = self._cell(sample, name)
            except RowError as error:
                cells[PROBLEM] = cells[PROBLEM] or str(error)
        return cells, sum(len(content or b"") for content in sample.files.values())

    def _cell(self, sample: Sample, name: str) -> Any:
        if name == "key":
            return sample.key
        kind = self.schema.field(name).type
        if kind == MEDIA_STRUCT:
            extension = _extension_for(name, sample)
            return {"bytes": sample.files[extension], "path": f"{sample.key}.{extension}"}
        extension = "json" if name in self.json_names else name
        content = sample.files.get(extension)
        if content is None or kind == pa.binary():
            return content
        text = sidecar_text(content, f"its .{extension}")
        return json_fields(text, "its .json").get(name) if name in self.json_names else text


@dataclass(frozen=True)
class TarShard:
    """A tar file as a `RowFile`. One that is compressed can only be read from its start."""

    file: InputFile
    columns: _Columns

    def row_groups(self, names: list[str]) -> list[RowGroup]:
        return [group for group, _ in self._groups]

    def read(self, names: list[str], first_group: int = 0) -> Iterator[pa.RecordBatch]:
        offset = self._groups[first_group][1] if first_group else 0
        samples = samples_in(self.file, partial(self.columns.is_read, names), offset)
        records = (self.columns.record(sample, names) for sample in samples)
        return batches_of(records, self.columns.schema, names)

    @cached_property
    def _groups(self) -> list[tuple[RowGroup, int]]:
        """Each with its place in the file. They travel with the shard, so it is walked once."""
        groups: list[tuple[RowGroup, int]] = []
        for row, sample in enumerate(samples_in(self.file, lambda extension: False)):
            if not groups or _is_full(groups[-1][0]):
                groups.append((RowGroup(row, row, 0), sample.offset))
            group, offset = groups[-1]
            groups[-1] = RowGroup(group.start, row + 1, group.size + sample.size), offset
        return groups


def open_shards(files: list[InputFile], folder: Location, wanted: Sequence[str]) -> Rows:
    columns = _find_columns(files, wanted)

    def shards(names: list[str]) -> Iterator[TarShard]:
        return (TarShard(file, columns) for file in files)

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        for shard in shards(names):
            yield from shard.read(names)

    return Rows(
        columns.schema, read, folder, None, None if any(map(is_compressed, files)) else shards
    )


def _find_columns(files: list[InputFile], wanted: Sequence[str]) -> _Columns:
    """A media file's own extension, and a field of the JSON, is a column only where it is named."""
    types = {"key": pa.string()}
    modalities: dict[str, str] = {}
    json_names: set[str] = set()
    samples = (
        one for file in files for one in samples_in(file, lambda name: not _modality_of(name))
    )
    problem = None
    for number, sample in enumerate(samples):
        problem = problem or sample.problem
        missing = set(wanted).difference(types, modalities, json_names)
        if number >= (MOST_SAMPLES if missing else FIRST_SAMPLES):
            break
        for extension, content in sample.files.items():
            modality = _modality_of(extension)
            if modality:
                if modality == "video" and "audio" in wanted:
                    modalities["audio"] = "audio"
                modalities[modality] = modality
                if extension in wanted:
                    modalities[extension] = modality
            elif extension not in types and extension not in CELL_MODALITIES:
                types[extension] = _type_of(extension, content or b"")
        if missing and sample.files.get("json"):
            with suppress(RowError):
                fields = json_fields(sidecar_text(sample.files["json"] or b"", ""), "")
                json_names |= missing.intersection(fields)
    if problem and not modalities and len(types) == 1:
        raise JobError(f"The input has no rows: {problem}.")
    json_names = json_names.difference(types, modalities)
    types |= dict.fromkeys(modalities, MEDIA_STRUCT) | dict.fromkeys(
        sorted(json_names), pa.string()
    )
    features = {name: media_feature(modality) for name, modality in modalities.items()}
    return _Columns(with_features(pa.schema(types), features), frozenset(json_names))


def _modality_of(extension: str) -> str | None:
    return modality_of_name(f".{extension}")


def _type_of(extension: str, content: bytes) -> pa.DataType:
    is_text = b"\0" not in content and content.decode(errors="replace").encode() == content
    return pa.string() if is_text or extension in ("txt", "json") else pa.binary()


def _extension_for(column: str, sample: Sample) -> str:
    """For `image`, `KEY.jpg` beats `KEY.depth.png`. For `audio`, a video will do."""
    if column in sample.files:
        return column
    found = [extension for extension in sample.files if _modality_of(extension) == column]
    if column == "audio" and not found:
        found = [extension for extension in sample.files if _modality_of(extension) == "video"]
    found = [extension for extension in found if "." not in extension] or found
    if not found:
        raise RowError(
            f"the sample has no {column}; a sample's files must be neighbours in the tar, "
            "as with --sort=name"
        )
    if len(found) > 1:
        raise RowError(
            f"the sample has both .{found[0]} and .{found[1]}; name one in place of {{{column}}}, "
            f"as {{{found[0]}}}"
        )
    return found[0]


def _is_full(group: RowGroup) -> bool:
    return group.size >= GROUP_BYTES or group.stop - group.start >= BATCH_ROWS
