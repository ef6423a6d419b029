"""Turns a JSON Schema into a grammar for llguidance. It needs neither torch nor a tokenizer."""

import copy
import json
from typing import Any

from llguidance import LLMatcher

from mmbatch.models.errors import JobError

LARGEST_INTEGER = 2**53 - 1
# One fixed spacing: given a choice, small models pad their answer until max_tokens.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HOLDS_ONE = ("items", "additionalProperties")
_HOLDS_A_LIST = ("anyOf", "oneOf", "prefixItems")
_HOLDS_NAMED = ("properties", "$defs", "definitions")


def grammar_of(schema: dict[str, Any]) -> str:
    """Refuses a schema that no answer could meet, or that llguidance can't enforce."""
    narrowed = copy.deepcopy(schema)
    _narrow(narrowed, closes="allOf" not in json.dumps(schema))
    try:
        grammar = LLMatcher.grammar_from_json_schema(narrowed, overrides=_SPACING)
        complaint = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        complaint = str(error)
    if complaint:
        raise JobError(f"it can't be enforced: {' '.join(complaint.split())[:300]}")
    return grammar


def _narrow(schema: Any, closes: bool) -> None:
    """Rule out what a typed column could not hold: fields it doesn't name, and huge integers."""
    if not isinstance(schema, dict):
        return
    kinds = schema.get("type")
    if "integer" in (kinds if isinstance(kinds, list) else [kinds]):
        for bound, sign in (("minimum", -1), ("maximum", 1)):
            if not {bound, f"exclusive{bound.title()}"} & schema.keys():
                schema[bound] = sign * LARGEST_INTEGER
    if "properties" in schema:
        schema.setdefault("type", "object")
        if closes and not {"anyOf", "oneOf", "$ref"} & schema.keys():
            schema["additionalProperties"] = False
    for key, value in schema.items():
        if key in _HOLDS_ONE:
            _narrow(value, closes)
        elif key in (*_HOLDS_A_LIST, "allOf", *_HOLDS_NAMED) and isinstance(value, list | dict):
            for inner in value.values() if isinstance(value, dict) else value:
                _narrow(inner, closes)
