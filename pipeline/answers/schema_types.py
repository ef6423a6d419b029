"""The Arrow type that holds every answer to a JSON Schema, and fits an answer to it."""

import math
from functools import reduce
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from mmbatch.models.errors import JobError, RowError, suggest

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.null(),
}


def arrow_type(schema: dict[str, Any]) -> pa.DataType:
    """Refuses a schema whose answers have no one type."""
    try:
        return _type_of(schema, schema, "the answer", ())
    except (TypeError, AttributeError, LookupError, pa.ArrowException) as error:
        raise JobError(f"it is not a valid JSON Schema ({error!r:.100})") from error


def fitted(value: Any, kind: pa.DataType) -> Any:
    """`value` as a column of this type holds it. A part that would be lost fails the row."""
    if value is None:
        return None
    if isinstance(value, dict) and pa.types.is_struct(kind) and value.keys() <= set(kind.names):
        return {name: fitted(one, kind.field(name).type) for name, one in value.items()}
    if isinstance(value, list) and pa.types.is_list(kind):
        return [fitted(one, kind.value_type) for one in value]
    if type(value) in (int, float) and abs(value) < 1e308:
        if kind == pa.float64():
            return float(value)
        if kind == pa.int64() and abs(value) < 2**63 and value == math.floor(value):
            return int(value)
    if (type(value), kind) in ((str, pa.string()), (bool, pa.bool_())):
        return value
    raise RowError(f"the answer has a value that a column of type {kind!s:.60} can't hold")


def _type_of(schema: Any, root: Any, place: str, followed: tuple[str, ...]) -> pa.DataType:
    if not isinstance(schema, dict):
        raise JobError(f"{place} needs a schema that gives its `type`")
    found = []
    if reference := schema.get("$ref"):
        if reference in followed:
            raise JobError(f"{place} is recursive, and no column's type is")
        found.append(_type_of(_resolve(reference, root), root, place, (*followed, reference)))
    if values := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return _common([pa.infer_type([value]) for value in values], place)
    implied = "object" if "properties" in schema else "array" if "items" in schema else []
    kinds = schema.get("type", implied)
    options = [one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key, [])]
    # An option with only constraints, such as `required`, adds no type.
    typed = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
    found += [_type_of(one, root, place, followed) for one in options if typed & one.keys()]
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind == "object" and (schema.get("properties") or not found):
            found.append(_struct_of(schema, root, place, followed))
        elif kind == "array" and ("items" in schema or not found):
            items = [*schema.get("prefixItems", []), schema.get("items")]
            if len(items) > 1 and not items[-1]:
                items.pop()
            inner = [_type_of(one, root, f"each item of {place}", followed) for one in items]
            found.append(pa.list_(_common(inner, f"each item of {place}")))
        elif kind in _SCALARS:
            found.append(_SCALARS[kind])
        elif kind not in ("object", "array"):
            known = suggest(str(kind), [*_SCALARS, "object", "array"]).rstrip(".")
            raise JobError(f"{place} has the unknown type '{kind}'. {known}")
    if not found:
        raise JobError(f"{place} needs a schema that gives its `type`")
    return _common(found, place)


def _struct_of(schema: Any, root: Any, place: str, followed: tuple[str, ...]) -> pa.DataType:
    if not schema.get("properties"):
        raise JobError(f"{place} needs `properties`, because a struct has fixed fields")
    return pa.struct(
        {
            name: _type_of(inner, root, f"'{name}'", followed)
            for name, inner in schema["properties"].items()
        }
    )


def _common(kinds: list[pa.DataType], place: str) -> pa.DataType:
    schemas = [pa.schema({"value": kind}) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        listed = " or ".join(dict.fromkeys(map(str, kinds)))
        raise JobError(f"{place} may be {listed:.120}, and a column has one type") from None


def _resolve(reference: str, root: Any) -> Any:
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise JobError(f"'{reference}' lies outside the schema; put it under $defs")
    names = (step.replace("~1", "/").replace("~0", "~") for step in steps)
    return reduce(lambda node, key: node[int(key) if isinstance(node, list) else key], names, root)
