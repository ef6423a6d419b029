"""How a job's tasks depend on each other: which answers fill a prompt, and which `when` asks of."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.spec.conditions import Condition
from mmbatch.jobs.spec.plain_values import plain_answer
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import JobError, RowError, suggest
from mmbatch.pipeline.answers.schema_types import arrow_type
from mmbatch.pipeline.request import SKIPPED, Answer

_OUTCOMES = ("finish_reason", "output_tokens")
logger = logging.getLogger("mmbatch")


class Reference(NamedTuple):
    """A value in another task's answer."""

    task: int
    source: str  # "text", "json", one of `_OUTCOMES`, or a detail such as "scores"
    path: tuple[str | int, ...] = ()
    json_type: pa.DataType | None = None

    def value_in(self, answer: Answer) -> Any:
        if self.source == "text":
            return answer.response
        if self.source in _OUTCOMES:
            return getattr(answer, self.source)
        if self.source == "json":
            # As its column holds it, so that a fresh answer and a reused one fill a prompt alike.
            stored = pa.array([json.loads(answer.response or "null")], self.json_type)
            return field_of(stored.to_pylist()[0], self.path)
        return field_of(answer.unpacked_details().get(self.source), self.path)


class CellCondition(NamedTuple):
    column: str
    path: tuple[str, ...]  # to a field of a struct
    condition: Condition


@dataclass(frozen=True)
class Step:
    """A task's place among the others. Tasks go by their numbers."""

    fills: dict[str, Reference]  # by the name in the prompt
    on_answers: tuple[tuple[Reference, Condition], ...]
    on_cells: tuple[CellCondition, ...]
    needs: dict[int, str]  # with their names

    @property
    def references(self) -> list[Reference]:
        return [*self.fills.values(), *(reference for reference, _ in self.on_answers)]

    def decide(self, answers: Mapping[int, Answer]) -> dict[str, str] | Answer:
        """The texts for its prompt, or why it is not asked. `answers` are those that it needs."""
        if any(answer.is_skipped for answer in answers.values()):
            return SKIPPED
        try:
            for reference, condition in self.on_answers:
                answer = answers[reference.task]
                if not (answer.error or condition.holds(reference.value_in(answer))):
                    return SKIPPED
        except RowError as error:
            return Answer.failed("step", str(error))
        for task, name in self.needs.items():
            if answers[task].error:
                return Answer.failed("step", f"it needs the answer of '{name}', which failed")
        return {name: _as_text(one.value_in(answers[one.task])) for name, one in self.fills.items()}


def find_steps(tasks: Mapping[str, Task], schema: pa.Schema) -> tuple[Step, ...]:
    """One for each task. An input column wins over a task of its name."""
    steps = tuple(_step_of(task, tasks, schema) for task in tasks.values())
    try:
        in_order(steps)
    except CycleError as error:
        cycle = " -> ".join(list(tasks)[number] for number in error.args[1])
        raise JobError(f"The tasks need each other's answers in a cycle: {cycle}.") from None
    return steps


def in_order(steps: Sequence[Step]) -> list[int]:
    """Each task comes after those that it needs."""
    graph = {number: step.needs for number, step in enumerate(steps)}
    return list(TopologicalSorter(graph).static_order())


def ancestors(steps: Sequence[Step]) -> list[list[int]]:
    """For each task, all that come before it."""
    found: list[set[int]] = [set() for _ in steps]
    for number in in_order(steps):
        for needed in steps[number].needs:
            found[number] |= found[needed] | {needed}
    return [sorted(numbers) for numbers in found]


def field_of(value: Any, path: Sequence[str | int]) -> Any:
    for key in path:
        if value is not None:
            value = value[key] if isinstance(key, int) else value.get(key)
    return value


def _step_of(task: Task, tasks: Mapping[str, Task], schema: pa.Schema) -> Step:
    fills = {}
    for name in task.template_columns:
        reference = None if name in schema.names else _reference(name, tasks)
        if reference:
            fills[name] = reference
    on_answers = []
    on_cells = []
    for name, given in task.when.items():
        column = _column_and_path(name, schema)
        reference = None if column else _reference(name, tasks)
        if reference:
            condition = Condition.parse(given, plain_answer)
            _check_choices(name, condition, reference, tasks)
            on_answers.append((reference, condition))
        elif column:
            if name in tasks:
                logger.warning("`when` reads the input's column '%s', and not that task.", name)
            on_cells.append(CellCondition(*column, Condition.parse(given)))
        else:
            known = suggest(name, [*schema.names, *filter(None, tasks)])
            raise JobError(f"`when` names '{name}', which is no column and no task. {known}")
    references = [*fills.values(), *(reference for reference, _ in on_answers)]
    needs = {reference.task: list(tasks)[reference.task] for reference in references}
    return Step(fills, tuple(on_answers), tuple(on_cells), needs)


def _reference(name: str, tasks: Mapping[str, Task]) -> Reference | None:
    """The names are those of the output's columns. The task with the longest name wins."""
    for task_name in sorted(filter(None, tasks), key=len, reverse=True):
        if not name.startswith(task_name):
            continue
        number, task = list(tasks).index(task_name), tasks[task_name]
        ending = name.removeprefix(task_name)
        if task.schema_ is not None and ending[:1] in ("", "."):
            json_type = arrow_type(task.schema_)
            path = _path_in(json_type, ending[1:], name) if ending else ()
            return Reference(number, "json", path, json_type)
        if not ending:
            return Reference(number, "text")
        if ending[0] == ".":
            raise JobError(f"'{name}' names a field, but the task '{task_name}' has no `schema`.")
        if ending.startswith("_scores.") and task.choices:
            choice = ending.removeprefix("_scores.")
            if choice not in task.choices:
                raise JobError(f"'{name}' names no choice. {suggest(choice, task.choices)}")
            return Reference(number, "scores", (task.choices.index(choice),))
        has_reasoning = ending == "_reasoning" and task.reasoning == "separate"
        if ending[0] == "_" and (ending[1:] in (*_OUTCOMES, "language") or has_reasoning):
            return Reference(number, ending[1:])
    return None


def _column_and_path(name: str, schema: pa.Schema) -> tuple[str, tuple[str, ...]] | None:
    if name in schema.names:
        return name, ()
    column, _, fields = name.partition(".")
    if column not in schema.names:
        return None
    return column, _path_in(schema.field(column).type, fields, name)


def _path_in(parent: pa.DataType, fields: str, name: str) -> tuple[str, ...]:
    known = parent.names if pa.types.is_struct(parent) else []
    if fields in known:
        return (fields,)
    first, _, rest = fields.partition(".")
    if first not in known:
        raise JobError(f"'{name}' names a field that is not there. {suggest(first, known)}")
    return (first, *_path_in(parent.field(first).type, rest, name))


def _check_choices(
    name: str, condition: Condition, reference: Reference, tasks: Mapping[str, Task]
) -> None:
    """A slip of the pen would skip every row."""
    choices = list(tasks.values())[reference.task].choices
    if choices and reference.source == "text":
        for value in sorted(condition.values - set(map(plain_answer, choices))):
            raise JobError(
                f"`when` waits for '{value}', which '{name}' never answers. "
                f"{suggest(value, choices)}"
            )


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
