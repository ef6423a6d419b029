"""Reads YAML as people mean it: a repeated key is an error, and `yes` among words is a word."""

from typing import Any

import yaml

from mmbatch.models.errors import JobError

_TEXT, _BOOL, _NULL = (f"tag:yaml.org,2002:{name}" for name in ("str", "bool", "null"))
WORD_KEYS = ("choices", "stop", "label", "messages", "keep", "revision", "split", "config")
"""Their values are text as it was typed, also where it looks like 007, 1.10 or true."""


def parse_yaml(text: str | bytes, what: str, key: str = "") -> Any:
    """`key` is the one whose value the text is."""
    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _keep_words(root, tuple(key.split(".")), set())
        return loader.construct_document(root)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise JobError(
            f"{what} is not valid YAML: {error}\n"
            "Text that starts with { or holds ': ' needs quotes, as in prompt: \"{image}Why?\"."
        ) from None


def _keep_words(node: yaml.Node, path: tuple[str, ...], seen: set[int]) -> None:
    if id(node) in seen:  # through an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        names = set()
        for key, value in node.value:
            if (name := str(key.value)) in names:
                raise yaml.YAMLError(f"the key '{name}' repeats on line {key.start_mark.line + 1}")
            names.add(name)
            if isinstance(key, yaml.ScalarNode) and name != "<<":
                key.tag = _TEXT
            _keep_words(value, (*path, name), seen)
    elif isinstance(node, yaml.SequenceNode):
        for element in node.value:
            if element.tag == _NULL and (path[-1] in ("choices", "type")):
                element.tag = _TEXT
            _keep_words(element, path, seen)
    elif _is_word(node, path):
        node.tag = _TEXT


def _is_word(node: yaml.Node, path: tuple[str, ...]) -> bool:
    if "schema" not in path:
        return path[-1] in WORD_KEYS and "processor" not in path and node.tag != _NULL
    if path[-1] in ("enum", "const", "required"):
        is_yes_or_no = node.tag == _BOOL and node.value.lower() not in ("true", "false")
        return is_yes_or_no or node.tag.endswith("timestamp")
    return path[-1] == "type" and node.tag == _NULL
