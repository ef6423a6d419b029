"""The columns that hold one task's answers in the output."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mmbatch.jobs.spec.task import Task
from mmbatch.pipeline.answers.schema_types import arrow_type
from mmbatch.pipeline.request import Answer, RequestHash, packed_details

OUTCOME_TYPES = {
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "output_tokens": pa.int64(),
    "error": pa.string(),
    "request_hash": pa.string(),
}


@dataclass(frozen=True)
class AnswerColumns:
    """All but the types is noted in a part's footer, and is enough to read the part."""

    task: str = ""
    form: str = "text"  # or "typed", "embedding", or "packed" for answers that are set aside
    scores: bool = False
    logprobs: bool = False
    value_type: Any = field(default=pa.string(), compare=False)
    choices: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of_task(cls, name: str, task: Task) -> "AnswerColumns":
        if task.schema_ is not None:
            return cls(name, "typed", False, task.logprobs, arrow_type(task.schema_))
        choices = tuple(task.choices or ())
        return cls(name, "text", bool(choices), task.logprobs, choices=choices)

    @property
    def value(self) -> str:
        return "embedding" if self.form == "embedding" else self.task or "response"

    @property
    def names(self) -> list[str]:
        return [self.value, *self._detail_columns().values(), *map(self.outcome, OUTCOME_TYPES)]

    def outcome(self, name: str) -> str:
        return f"{self.task}_{name}" if self.task else name

    def to_record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("task", "form", "scores", "logprobs")}

    def arrays(self, requests: Sequence[RequestHash], answers: Sequence[Answer]) -> dict[str, Any]:
        details = [answer.unpacked_details() for answer in answers]
        values: list[Any] = [answer.response for answer in answers]
        if self.form == "typed":
            values = [None if text is None else json.loads(text) for text in values]
        elif self.form == "embedding":
            values = [one.get("embedding") for one in details]
        kind = pa.list_(pa.float32()) if self.form == "embedding" else self.value_type
        arrays = {self.value: pa.array(values, kind)}
        for name, column in self._detail_columns().items():
            if name == "details":
                arrays[column] = pa.array([answer.details for answer in answers], pa.binary())
                continue
            cells: list[Any] = [one.get(name) for one in details]
            kind = pa.list_(pa.float64())
            if name == "scores":  # a struct, because `datasets` reads no maps
                kind = pa.struct(dict.fromkeys(self.choices, pa.float64()))
                cells = [scores and tuple(scores) for scores in cells]
            arrays[column] = pa.array(cells, kind)
        return arrays | outcome_arrays(requests, answers, self.outcome(""))

    def read(self, batch: pa.RecordBatch) -> Iterator[tuple[RequestHash, Answer]]:
        detail_names = list(self._detail_columns())
        for value, *cells in zip(*(batch[name].to_pylist() for name in self.names), strict=True):
            *outcome, request = cells[len(detail_names) :]
            details = dict(zip(detail_names, cells, strict=False))
            if details.get("scores"):
                details["scores"] = list(details["scores"].values())
            if self.form == "embedding":
                details["embedding"], value = value, None
            elif self.form == "typed" and outcome[-1] is None:
                value = json.dumps(value)
            packed = details["details"] if self.form == "packed" else packed_details(**details)
            yield RequestHash(bytes.fromhex(request)), Answer._make([value, *outcome, packed])

    def _detail_columns(self) -> dict[str, str]:
        held = {"scores": self.scores, "logprobs": self.logprobs, "details": self.form == "packed"}
        return {name: f"{self.value}_{name}" for name, is_held in held.items() if is_held}


def outcome_arrays(
    requests: Sequence[bytes], answers: Sequence[Answer], prefix: str = ""
) -> dict[str, Any]:
    hashes = [request.hex() for request in requests]
    return {
        prefix + name: pa.array(
            hashes if name == "request_hash" else [getattr(one, name) for one in answers], kind
        )
        for name, kind in OUTCOME_TYPES.items()
    }
