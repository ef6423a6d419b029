"""Reads YAML as people mean it: a repeated key is an error, and `yes` among words is a word."""

from typing import Any

# Not ruamel.yaml: in both of its YAML versions, it reads `1e3` and others to different values.
import yaml

from mmbatch.models.errors import JobError
from mmbatch.pipeline.nesting import TooNested, compose_yaml

_TEXT = "tag:yaml.org,2002:str"
_BOOL = "tag:yaml.org,2002:bool"
_NULL = "tag:yaml.org,2002:null"
_TIMESTAMP = "tag:yaml.org,2002:timestamp"
_MERGE_KEY = "<<"
WORD_KEYS = (
    *("choices", "stop", "label", "messages", "keep", "revision", "split", "config"),
    *("column", "pages", "track", "redo"),
)
"""Their values are text as it was typed, also where it looks like 007, 1.10 or true."""


def parse_yaml(text: str | bytes, what: str, key: str = "") -> Any:
    """`what` names the text in an error. `key` is the job key whose value the text is."""
    try:
        loader = yaml.SafeLoader(text)
        root = compose_yaml(loader)
        if root is None:
            return None
        _keep_words(root, tuple(key.split(".")), set())
        return loader.construct_document(root)
    except TooNested as error:
        raise JobError(f"{what} is refused: {error}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(
            f"{what} is not valid YAML: {error}\n"
            "Text that starts with { or holds ': ' needs quotes, as in prompt: \"{image}Why?\"."
        ) from None


def _keep_words(node: yaml.Node, path: tuple[str, ...], seen: set[int]) -> None:
    """Tags keys and words as text, before PyYAML makes booleans, numbers or dates of them."""
    if id(node) in seen:  # through an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        _refuse_repeated_keys(node)
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != _MERGE_KEY:
                key.tag = _TEXT
            _keep_words(value, (*path, str(key.value)), seen)
    elif isinstance(node, yaml.SequenceNode):
        for element in node.value:
            if element.tag == _NULL and path[-1] in ("choices", "type"):
                element.tag = _TEXT
            _keep_words(element, path, seen)
    elif _is_word(node, path):
        node.tag = _TEXT


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    names = set()
    for key, _ in mapping.value:
        name = str(key.value)
        if name in names:
            raise yaml.YAMLError(f"the key '{name}' repeats on line {key.start_mark.line + 1}")
        names.add(name)


def _is_word(node: yaml.Node, path: tuple[str, ...]) -> bool:
    key = path[-1]
    if path[-2:-1] in (("when",), ("examples",)) and path[-3:-2] != ("tasks",):
        return node.tag != _NULL
    if "schema" not in path:
        return key in WORD_KEYS and "processor" not in path and node.tag != _NULL
    if key in ("enum", "const", "required"):
        is_yes_or_no = node.tag == _BOOL and node.value.lower() not in ("true", "false")
        return is_yes_or_no or node.tag == _TIMESTAMP
    return key == "type" and node.tag == _NULL
