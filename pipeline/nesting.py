"""Limits on how far a job's values nest. Through aliases, a short text can stand for a huge one."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml

MOST_LEVELS = 100
MOST_VALUES = 1_000_000
CHARACTERS_PER_VALUE = 100  # a long text counts as several
TOO_DEEP = f"it nests more than {MOST_LEVELS} levels deep, or holds itself"


class TooNested(ValueError):
    """Its message is a clause about "it"."""


def compose_yaml(loader: yaml.SafeLoader) -> yaml.Node | None:
    """The document's nodes, checked before merge keys are expanded."""
    try:
        root = loader.get_single_node()
    except RecursionError:
        raise TooNested(TOO_DEEP) from None
    check_nesting(root)
    return root


def check_nesting(root: Any) -> None:
    """Takes lists and dicts, or YAML's nodes. What is there many times is measured once."""
    sizes: dict[tuple[int, int], int] = {}

    def size_of(value: Any, level: int) -> int:
        if level > MOST_LEVELS:
            raise TooNested(TOO_DEEP)
        content = value.value if isinstance(value, yaml.Node) else value
        if isinstance(content, str | bytes):
            return 1 + len(content) // CHARACTERS_PER_VALUE
        place = (id(value), level)
        if place not in sizes:
            sizes[place] = 1 + sum(size_of(inner, level + 1) for inner in _inside(value))
        if sizes[place] > MOST_VALUES:
            raise TooNested(f"with every alias written out, it has over {MOST_VALUES:,} values")
        return sizes[place]

    size_of(root, 0)


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return value
    return []
