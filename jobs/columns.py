"""Works out which input columns are media, and which are copied to the output."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.cells import cells_of, media_values
from mmbatch.jobs.job import Job
from mmbatch.jobs.sources import Rows
from mmbatch.jobs.template import Column
from mmbatch.models.errors import JobError, suggest
from mmbatch.models.families import FamilyEntry
from mmbatch.pipeline.media.sniff import modality_of_bytes, modality_of_name

SAMPLE_CELLS = 16


@dataclass(frozen=True)
class Columns:
    kinds: dict[str, str]  # of the columns in the prompt: a modality, or "text"
    kept: list[str]

    def for_model(self, job: Job, family: FamilyEntry) -> "Columns":
        """Refuses what the model can't take. A speech model hears a video's sound track."""
        kinds = {
            name: "audio"
            if family.transcribes and kind == "video" and name not in job.media
            else kind
            for name, kind in self.kinds.items()
        }
        for name, kind in kinds.items():
            if kind != "text":
                family.require(kind, name)
        alone = [f"{{{name}}}" for name, kind in kinds.items() if kind == "audio"]
        if family.transcribes and (job.system or job.prompt not in alone):
            raise JobError(
                f"{family.name} takes a recording and no text. Give no `system`, and a prompt of "
                'only the audio column, such as "{audio}".'
            )
        if not family.transcribes and (job.audio.language or job.audio.task):
            raise JobError(f"`audio` is for speech models. Tell {family.name} in the prompt.")
        return Columns(kinds, self.kept)


def resolve_columns(job: Job, rows: Rows) -> Columns:
    pieces = (piece for template in job.templates.values() for piece in template)
    used = list(dict.fromkeys(piece.name for piece in pieces if isinstance(piece, Column)))
    for where, names in {
        "The prompt": used,
        "`media`": job.media,
        "`keep`": job.keep or [],
    }.items():
        for name in names:
            if name not in rows.schema.names:
                braces = " Write {{ and }} for literal braces." if names is used else ""
                raise JobError(
                    f"{where} names the column '{name}', which the input lacks. "
                    f"{suggest(name, rows.schema.names)}{braces}"
                )
    kinds = {name: job.media.get(name) or _kind_in_prompt(name, rows) for name in used}
    if job.keep is not None:
        return Columns(kinds, list(dict.fromkeys(job.keep)))
    given = {**job.media, **kinds}
    kept = [
        name for name in rows.schema.names if not _holds_media_bytes(name, rows, given.get(name))
    ]
    return Columns(kinds, kept)


def _kind_in_prompt(name: str, rows: Rows) -> str:
    element = _element_type(rows.schema.field(name).type)
    if _is_media_struct(element) or _is_binary(element):
        return _declared_modality(name, rows) or _sampled_modality(name, rows) or "image"
    is_text = element in (pa.string(), pa.large_string(), pa.string_view())
    return (is_text and _sampled_modality(name, rows)) or "text"


def _holds_media_bytes(name: str, rows: Rows, kind: str | None) -> bool:
    element = _element_type(rows.schema.field(name).type)
    if _is_media_struct(element):
        return "bytes" in element.names
    return _is_binary(element) and (kind or _sampled_modality(name, rows) or "text") != "text"


def _declared_modality(name: str, rows: Rows) -> str | None:
    """What the `datasets` library noted in the schema."""
    try:
        feature: Any = json.loads(rows.schema.metadata[b"huggingface"])["info"]["features"][name]
        while isinstance(feature, list) or "feature" in feature:
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        return {"Image": "image", "Video": "video", "Audio": "audio"}[feature["_type"]]
    except (TypeError, LookupError, ValueError):
        return None


def _sampled_modality(name: str, rows: Rows) -> str | None:
    """What the first items look like. Text counts as paths only if most of it does."""
    cells = (cell for batch in rows.batches([name]) for cell in cells_of(batch[name].drop_null()))
    values = (value for cell in cells for value in media_values(cell) if value)
    votes: Counter[str | None] = Counter()
    for value in islice(values, SAMPLE_CELLS):
        if isinstance(value, bytes) and (modality := modality_of_bytes(value)):
            votes[modality] += 1
        elif isinstance(value, str):
            votes[modality_of_name(value)] += 1
    others = votes.pop(None, 0)
    return votes.most_common(1)[0][0] if votes and votes.total() >= others else None


def _element_type(kind: pa.DataType) -> pa.DataType:
    while hasattr(kind, "value_type"):  # lists and dictionaries
        kind = kind.value_type
    return kind


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_media_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and ("bytes" in kind.names or kind.names == ["path"])
