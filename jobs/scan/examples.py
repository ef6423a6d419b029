"""Turns a task's `examples` into the turns that come before each row's own message."""

import json
from pathlib import Path
from typing import Any

from mmbatch.jobs.scan.cells import CellItem, media_values, text_of
from mmbatch.jobs.scan.clips import Clip, cell_items
from mmbatch.jobs.scan.columns import TEXT, Columns
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.prompts import Parts, fill_template
from mmbatch.jobs.spec.plain_values import plain_answer
from mmbatch.jobs.spec.task import Task
from mmbatch.jobs.spec.template import Column
from mmbatch.models.errors import JobError, RowError, suggest
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.request import EXAMPLES

ANSWER = "answer"


def example_turns(task: Task, columns: Columns, root: Path) -> list[Message[CellItem]]:
    """Refuses an example that can't be used. `root` is where its paths start."""
    if not task.examples:
        return []
    if not task.prompt:
        raise JobError("`examples` fill a `prompt`. With `messages`, put their turns in the cells.")
    template = task.templates["user"]
    names = list(dict.fromkeys(piece.name for piece in template if isinstance(piece, Column)))
    turns: list[Message[CellItem]] = []
    for number, example in enumerate(task.examples, 1):
        try:
            _check_keys(example, names)
            cells = {name: [_parts_of(example[name], name, columns, root)] for name in names}
            asked = fill_template(template, cells, 0)
            assert isinstance(asked, list)
            if not asked:
                raise RowError("its prompt is empty")
            turns += [Message("user", asked), Message("assistant", [_answer_of(example, task)])]
        except RowError as error:
            raise JobError(f"Example {number} can't be used: {str(error).rstrip('.')}.") from None
    return turns


def _check_keys(example: dict[str, Any], names: list[str]) -> None:
    if ANSWER in names:
        raise RowError(f"the prompt's column '{ANSWER}' has the name of the example's own answer")
    known = [*names, ANSWER]
    for name in example.keys() - known:
        raise RowError(f"the prompt has no column '{name}'. {suggest(name, known)}")
    for name in known:
        if name not in example:
            raise RowError(f"it has no '{name}'")


def _parts_of(cell: Any, name: str, columns: Columns, root: Path) -> Parts:
    kind = columns.kinds.get(name, TEXT)
    if kind == TEXT:
        return [text_of(cell)]
    items = cell_items(kind, list(media_values(cell)), EXAMPLES)
    return [item._replace(value=_place_of(item.value, Locator(root))) for item in items]


def _place_of(value: Any, locate: Locator) -> Any:
    if isinstance(value, Clip):
        return Clip([_place_of(one, locate) for one in value.values], value.view)
    place = locate(value)
    if isinstance(place, bytes):
        raise RowError("give its media as a path or a URL, and not as bytes")
    if isinstance(place, Path) and not place.is_file():
        raise RowError(f"there is no file {place}")
    return place


def _answer_of(example: dict[str, Any], task: Task) -> str:
    answer = example[ANSWER]
    if task.choices:
        choices = {plain_answer(choice): choice for choice in task.choices}
        if answer not in task.choices and plain_answer(answer) not in choices:
            raise RowError(f"its answer {answer!r:.80} is not among the `choices`")
        return str(answer) if answer in task.choices else choices[plain_answer(answer)]
    if answer is None or answer == "":
        raise RowError("its answer is empty")
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
