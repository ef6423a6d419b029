"""Finds a thinking model's reasoning, in the text of a prompt or of an answer."""

from typing import NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str
    gap: str = ""  # what such models write between their reasoning and their answer


MARKS = (
    Marks("<think>", "</think>", "\n\n"),
    Marks("[THINK]", "[/THINK]"),
    Marks("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<|channel>thought", "<channel|>"),
)


class Split(NamedTuple):
    reasoning: str | None  # None if the model wrote none
    answer: str


def left_open(prompt: str) -> Marks | None:
    """The block that a chat template has opened at the prompt's end."""
    for marks in MARKS:
        if prompt.rstrip().endswith(marks.opening):
            return marks
    return None


def closed(prompt: str) -> str:
    """With an empty block in place of an open one, so that the model answers at once."""
    marks = left_open(prompt)
    if marks is None:
        return prompt
    return prompt.rstrip() + marks.gap + marks.closing + marks.gap


def opened_by(answer: str) -> Marks | None:
    """Only the start counts. Later on, a mark is text that the model quotes."""
    for marks in MARKS:
        if answer.lstrip().startswith(marks.opening):
            return marks
    return None


def may_open(answer: str) -> bool:
    """Whether these first characters could still become an opening mark."""
    return any(marks.opening.startswith(answer.lstrip()) for marks in MARKS)


def split(answer: str, open_marks: Marks | None) -> Split:
    """`open_marks` is what the prompt left open. Reasoning that never ends leaves no answer."""
    marks = open_marks or opened_by(answer)
    if marks is None:
        return Split(None, answer)
    reasoning, _, rest = answer.lstrip().removeprefix(marks.opening).partition(marks.closing)
    return Split(reasoning.strip() or None, rest.lstrip())


def split_without_prompt(answer: str) -> Split:
    """Where the prompt's text is unknown, a closing mark alone shows that it opened a block."""
    for marks in MARKS:
        before, closing, _ = answer.partition(marks.closing)
        if closing and marks.opening not in before:
            return split(answer, opened_by(answer) or marks)
    return split(answer, None)
