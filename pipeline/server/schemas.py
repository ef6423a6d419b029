"""Checks answers against a JSON Schema."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from mmbatch.models.errors import JobError
from mmbatch.pipeline.answers.references import check_expansion


def validator_of(schema: dict[str, Any]) -> Validator:
    """Refuses a schema that is none."""
    check_expansion(schema)
    validator_class = validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise JobError(f"it is not a valid JSON Schema ({error.message:.200})") from None
    return validator_class(schema, registry=Registry())  # so that it fetches no reference
