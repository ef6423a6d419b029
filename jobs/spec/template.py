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
    for match in _PIECE.finditer(text):
        piece, column_name = match[0], match[1]
        if piece in ("{", "}", "{}"):
            raise ValueError(
                f"the '{piece}' at character {match.start() + 1} names no column. "
                "Write {{ and }} for literal braces"
            )
        if column_name:
            pieces.append(Column(column_name))
        elif piece in ("{{", "}}"):
            pieces.append(piece[0])
        else:
            pieces.append(piece)
    return pieces
