"""Works out which input columns are media, and which are copied to the output."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.scan.cells import cells_of, conversations_of, media_values
from mmbatch.jobs.scan.locator import is_address
from mmbatch.jobs.scan.openai_messages import CellItem, read_conversation
from mmbatch.jobs.sources.features import declared_modality
from mmbatch.jobs.sources.rows import Rows
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError, RowError, suggest
from mmbatch.models.families import FamilyEntry
from mmbatch.pipeline.media.sniff import MODALITIES, modality_of_bytes, modality_of_name

CONVERSATION = "messages"
SAMPLE_CELLS = 16
_TELLING_NAME = re.compile(r"(image|video|audio)s?(_?(url|uri|path|file)s?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    kinds: dict[str, str]  # of the columns in the prompts: a modality, "text" or `CONVERSATION`
    kept: list[str]
    modalities: tuple[str, ...] = MODALITIES  # that the model takes

    def for_model(self, job: Job, family: FamilyEntry) -> "Columns":
        """Refuses what the model can't take. A speech model hears a video's sound track."""
        kinds = {
            name: "audio"
            if family.transcribes and kind == "video" and name not in job.media
            else kind
            for name, kind in self.kinds.items()
        }
        for name, kind in kinds.items():
            if kind in MODALITIES:
                family.require(kind, name)
        alone = [f"{{{name}}}" for name, kind in kinds.items() if kind == "audio"]
        for task in job.all_tasks.values() if family.transcribes else ():
            if task.system or task.prompt not in alone:
                raise JobError(
                    f"{family.name} takes a recording and no text. Give no `system`, and a prompt "
                    'of only the audio column, such as "{audio}".'
                )
            if task.choices or task.schema_:
                raise JobError(f"{family.name} only transcribes. Remove `choices` and `schema`.")
        if not family.transcribes and (job.audio.language or job.audio.task):
            raise JobError(f"`audio` is for speech models. Tell {family.name} in the prompt.")
        if job.precision == "int8" and not family.modalities:
            raise JobError(f"int8 is for encoders, and {family.name} has none. Use precision auto.")
        return replace(self, kinds=kinds, modalities=family.modalities)


def resolve_columns(job: Job, rows: Rows) -> Columns:
    _check_names(job, rows.schema.names)
    tasks = job.all_tasks.values()
    used = dict.fromkeys(name for task in tasks for name in task.template_columns)
    kinds = {name: job.media.get(name) or _kind_in_prompt(name, rows) for name in used}
    for name in filter(None, (task.messages_column for task in tasks)):
        if name in used:
            raise JobError(f"The column '{name}' can't be both the messages and part of a prompt.")
        kinds[name] = CONVERSATION
    if job.keep is not None:
        return Columns(kinds, list(dict.fromkeys(job.keep)))
    given = {**job.media, **kinds}
    kept = [
        name for name in rows.schema.names if not _holds_media_bytes(name, rows, given.get(name))
    ]
    return Columns(kinds, kept)


def _check_names(job: Job, known: list[str]) -> None:
    if not (job.prompt or job.messages or job.tasks or job.messages_column in known):
        raise JobError("The job has no `prompt`. Set it in the job file, or pass --prompt.")
    for where, names in job.named_columns().items():
        for name in names:
            if name not in known:
                braces = " Write {{ and }} for literal braces." if where == "The prompt" else ""
                raise JobError(
                    f"{where} names the column '{name}', which the input lacks. "
                    f"{suggest(name, known)}{braces}"
                )


def _kind_in_prompt(name: str, rows: Rows) -> str:
    element = _element_type(rows.schema.field(name).type)
    if _is_media_struct(element) or _is_binary(element):
        stated = declared_modality(rows.schema, name) or _sampled_modality(name, rows)
        return stated or _named_modality(name) or "image"
    is_link = pa.types.is_struct(element) and "url" in element.names
    return ((_is_text(element) or is_link) and _sampled_modality(name, rows)) or "text"


def _holds_media_bytes(name: str, rows: Rows, kind: str | None) -> bool:
    element = _element_type(rows.schema.field(name).type)
    if kind == CONVERSATION:
        cells = (
            one for b in rows.batches([name], SAMPLE_CELLS) for one in conversations_of(b[name])
        )
        return any(_is_inline(value) for cell in cells for value in _values_in_messages(cell))
    if _is_media_struct(element):
        return "bytes" in element.names
    if kind in MODALITIES and not _is_binary(element):
        return any(map(_is_inline, _sample(name, rows)))
    return _is_binary(element) and (kind or _sampled_modality(name, rows) or "text") != "text"


def _sampled_modality(name: str, rows: Rows) -> str | None:
    """What the first items look like. Text counts as paths or URLs only if most of it does."""
    votes: Counter[str | None] = Counter()
    for value in _sample(name, rows):
        if isinstance(value, bytes) and (modality := modality_of_bytes(value)):
            votes[modality] += 1
        elif isinstance(value, str):
            # Without an extension, only the column's name can tell.
            named = _named_modality(name)
            points = named and (
                is_address(value) or os.path.isfile(os.path.join(rows.folder, value))
            )
            votes[modality_of_name(value) or (named if points else None)] += 1
    others = votes.pop(None, 0)
    return votes.most_common(1)[0][0] if votes and votes.total() >= others else None


def _named_modality(name: str) -> str | None:
    found = _TELLING_NAME.fullmatch(name)
    return found[1].lower() if found else None


def _cells(name: str, rows: Rows) -> Iterator[Any]:
    return (cell for batch in rows.batches([name]) for cell in cells_of(batch[name].drop_null()))


def _sample(name: str, rows: Rows) -> Iterator[Any]:
    values = (value for cell in _cells(name, rows) for value in media_values(cell) if value)
    return islice(values, SAMPLE_CELLS)


def _values_in_messages(cell: Any) -> list[Any]:
    with suppress(RowError):
        parts = (part for _, parts in read_conversation(cell, "") for part in parts)
        return [part.value for part in parts if isinstance(part, CellItem)]
    return []


def _is_inline(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:"))


def _element_type(kind: pa.DataType) -> pa.DataType:
    while hasattr(kind, "value_type"):  # lists and dictionaries
        kind = kind.value_type
    return kind


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_media_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and ("bytes" in kind.names or kind.names == ["path"])
