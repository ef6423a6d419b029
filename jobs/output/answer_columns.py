"""The columns that hold one task's answers in the output."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

import pyarrow as pa

from mmbatch.jobs.spec.task import Task
from mmbatch.pipeline.answers.schema_types import arrow_type
from mmbatch.pipeline.request import Answer, RequestHash, packed_details

Form = Literal["text", "typed", "embedding", "packed"]
"""A typed answer follows a schema. Packed ones are set aside, with their details in one cell."""

OUTCOME_TYPES = {
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "output_tokens": pa.int64(),
    "error": pa.string(),
    "request_hash": pa.string(),
}
_DETAIL_TYPES = {
    "logprobs": pa.list_(pa.float64()),
    "reasoning": pa.string(),
    "segments": pa.list_(
        pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})
    ),
    "language": pa.string(),
    "stage": pa.string(),
    "perceptual_hash": pa.string(),
}
LATER_FIELDS = ("timestamps", "stage", "perceptual_hash")
"""Those of `AnswerColumns` that need format 5."""


@dataclass(frozen=True)
class AnswerColumns:
    """All but the types is noted in a part's footer, and is enough to read the part."""

    task: str = ""
    form: Form = "text"
    scores: bool = False
    logprobs: bool = False
    reasoning: bool = False
    timestamps: bool = False
    stage: bool = False  # of a cascade
    perceptual_hash: bool = False
    value_type: Any = field(default=pa.string(), compare=False)
    choices: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of_task(cls, name: str, task: Task, *, timestamps: bool = False) -> "AnswerColumns":
        reasoning = task.reasoning == "separate"
        columns = cls(name, logprobs=task.logprobs, reasoning=reasoning, timestamps=timestamps)
        if task.schema_ is not None:
            return replace(columns, form="typed", value_type=arrow_type(task.schema_))
        choices = tuple(task.choices or ())
        return replace(columns, scores=bool(choices), choices=choices, stage=bool(task.cascade))

    @property
    def value(self) -> str:
        """The name of the column that holds the answer itself."""
        if self.form == "embedding":
            return "embedding"
        return self.task or "response"

    @property
    def names(self) -> list[str]:
        return [self.value, *self._detail_columns().values(), *map(self.outcome, OUTCOME_TYPES)]

    def outcome(self, name: str) -> str:
        return f"{self.task}_{name}" if self.task else name

    def to_record(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in ("task", "form", "scores", "logprobs")}
        # Format 2 has no such fields.
        return record | {name: True for name in ("reasoning", *LATER_FIELDS) if getattr(self, name)}

    def arrays(self, requests: Sequence[RequestHash], answers: Sequence[Answer]) -> dict[str, Any]:
        details = []
        if self.form == "embedding" or self._detail_columns():
            details = [answer.unpacked_details() for answer in answers]
        arrays = {self.value: self._value_array(answers, details)}
        for name, column in self._detail_columns().items():
            if name == "scores":
                arrays[column] = self._scores_array(details)
            elif name in _DETAIL_TYPES:
                cells = [detail.get(name) for detail in details]
                arrays[column] = pa.array(cells, _DETAIL_TYPES[name])
            else:
                arrays[column] = pa.array([answer.details for answer in answers], pa.binary())
        return arrays | outcome_arrays(requests, answers, self.outcome(""))

    def read(self, batch: pa.RecordBatch | pa.Table) -> Iterator[tuple[RequestHash, Answer]]:
        detail_names = list(self._detail_columns())
        columns = [batch[name].to_pylist() for name in self.names]
        if self.form == "text" and not detail_names:  # the usual case, and far quicker so
            *fields, hashes = columns
            for request, answer in zip(hashes, map(Answer, *fields), strict=True):
                yield RequestHash(bytes.fromhex(request)), answer
            return
        for value, *cells in zip(*columns, strict=True):
            *detail_cells, finish_reason, prompt_tokens, output_tokens, error, request = cells
            details = dict(zip(detail_names, detail_cells, strict=True))
            if details.get("scores"):
                details["scores"] = list(details["scores"].values())
            response = value
            if self.form == "embedding":
                details["embedding"] = value
                response = None
            elif self.form == "typed" and error is None and finish_reason != "skipped":
                response = json.dumps(value)
            packed = details["details"] if self.form == "packed" else packed_details(**details)
            answer = Answer(response, finish_reason, prompt_tokens, output_tokens, error, packed)
            yield RequestHash(bytes.fromhex(request)), answer

    def _value_array(self, answers: Sequence[Answer], details: list[dict[str, Any]]) -> pa.Array:
        if self.form == "embedding":
            embeddings = [detail.get("embedding") for detail in details]
            return pa.array(embeddings, pa.list_(pa.float32()))
        values: list[Any] = [answer.response for answer in answers]
        if self.form == "typed":
            values = [None if text is None else json.loads(text) for text in values]
        return pa.array(values, self.value_type)

    def _scores_array(self, details: list[dict[str, Any]]) -> pa.Array:
        """Structs, because `datasets` reads no maps."""
        cells = [tuple(detail["scores"]) if "scores" in detail else None for detail in details]
        return pa.array(cells, pa.struct(dict.fromkeys(self.choices, pa.float64())))

    def _detail_columns(self) -> dict[str, str]:
        """The column's name for each detail that these answers have."""
        columns = {}
        if self.scores:
            columns["scores"] = f"{self.value}_scores"
        if self.logprobs:
            columns["logprobs"] = f"{self.value}_logprobs"
        if self.form == "packed":
            columns["details"] = f"{self.value}_details"
        elif self.reasoning:
            columns["reasoning"] = f"{self.value}_reasoning"
        if self.timestamps:
            columns["segments"] = f"{self.value}_segments"
            columns["language"] = f"{self.value}_language"
        if self.stage:
            columns["stage"] = f"{self.value}_stage"
        if self.perceptual_hash:
            columns["perceptual_hash"] = "perceptual_hash"
        return columns


def outcome_arrays(
    requests: Sequence[bytes], answers: Sequence[Answer], prefix: str = ""
) -> dict[str, Any]:
    arrays = {}
    for name, column_type in OUTCOME_TYPES.items():
        if name == "request_hash":
            cells = list(map(bytes.hex, requests))
        else:
            cells = list(map(attrgetter(name), answers))
        arrays[prefix + name] = pa.array(cells, column_type)
    return arrays
