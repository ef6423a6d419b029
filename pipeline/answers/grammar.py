"""Turns a JSON Schema into a grammar for llguidance. It needs neither torch nor a tokenizer."""

import copy
import json
from typing import Any

from llguidance import LLMatcher

from mmbatch.models.errors import JobError
from mmbatch.pipeline.answers.references import check_expansion, subschemas

LARGEST_INTEGER = 2**53 - 1
# One fixed spacing: given a choice, small models pad their answer until max_tokens.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(schema: dict[str, Any]) -> str:
    """Refuses a schema that no answer could meet, or that llguidance can't enforce."""
    check_expansion(schema)
    narrowed = copy.deepcopy(schema)
    # The parts of an allOf each name some of the fields, so none of them may forbid the rest.
    _narrow(narrowed, forbid_other_fields="allOf" not in json.dumps(schema))
    try:
        grammar = LLMatcher.grammar_from_json_schema(narrowed, overrides=_SPACING)
        complaint = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        complaint = str(error)
    if complaint:
        raise JobError(f"it can't be enforced: {' '.join(complaint.split())[:300]}")
    return grammar


def _narrow(schema: Any, *, forbid_other_fields: bool) -> None:
    """Rule out what a typed column could not hold: fields it doesn't name, and huge integers."""
    if not isinstance(schema, dict):
        return
    type_names = schema.get("type")
    if not isinstance(type_names, list):
        type_names = [type_names]
    if "integer" in type_names:
        if "exclusiveMinimum" not in schema:
            schema.setdefault("minimum", -LARGEST_INTEGER)
        if "exclusiveMaximum" not in schema:
            schema.setdefault("maximum", LARGEST_INTEGER)
    if "properties" in schema:
        schema.setdefault("type", "object")
        if forbid_other_fields and schema.keys().isdisjoint({"anyOf", "oneOf", "$ref"}):
            schema["additionalProperties"] = False
    for subschema in subschemas(schema, "$defs", "definitions"):
        _narrow(subschema, forbid_other_fields=forbid_other_fields)
