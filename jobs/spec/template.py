"""Prompt templates: `{column}` is a cell, and `{{` and `}}` are braces."""

import re
from typing import NamedTuple

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]|[^{}]+")


class Column(NamedTuple):
    name: str


Template = list[str | Column]


def parse_template(text: str) -> Template:
    """Everything between braces is a column's name, dots and colons included."""
    pieces: Template = []
    for found in _PIECE.finditer(text):
        if found[0] in ("{", "}", "{}"):
            raise ValueError(
                f"the '{found[0]}' at character {found.start() + 1} names no column. "
                "Write {{ and }} for literal braces"
            )
        if found[1]:
            pieces.append(Column(found[1]))
        else:
            pieces.append(found[0][0] if found[0] in ("{{", "}}") else found[0])
    return pieces
