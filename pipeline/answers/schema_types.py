"""The Arrow type that holds every answer to a JSON Schema, and fits an answer to it."""

import math
from typing import Any

import pyarrow as pa

from mmbatch.models.errors import JobError, RowError, suggest
from mmbatch.pipeline.answers.references import check_expansion, resolve

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.null(),
}
_TYPE_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def arrow_type(schema: dict[str, Any]) -> pa.DataType:
    """Refuses a schema whose answers have no one type."""
    try:
        check_expansion(schema)
        return _type_of(schema, schema, "the answer", ())
    except (TypeError, AttributeError, LookupError, pa.ArrowException) as error:
        raise JobError(f"it is not a valid JSON Schema ({error!r:.100})") from error


def fitted(value: Any, column_type: pa.DataType) -> Any:
    """`value` as a column of this type holds it. A part that would be lost fails the row."""
    if value is None:
        return None
    if isinstance(value, dict):
        if pa.types.is_struct(column_type) and value.keys() <= set(column_type.names):
            return {name: fitted(value[name], column_type.field(name).type) for name in value}
    elif isinstance(value, list):
        if pa.types.is_list(column_type):
            return [fitted(element, column_type.value_type) for element in value]
    elif isinstance(value, str):
        if column_type == pa.string():
            return value
    elif isinstance(value, bool):
        if column_type == pa.bool_():
            return value
    elif isinstance(value, int | float) and abs(value) < 1e308:
        if column_type == pa.float64():
            return float(value)
        if column_type == pa.int64() and abs(value) < 2**63 and value == math.floor(value):
            return int(value)
    raise RowError(f"the answer has a value that a column of type {column_type!s:.60} can't hold")


def _type_of(schema: Any, root: Any, place: str, followed: tuple[str, ...]) -> pa.DataType:
    """`place` names the schema in errors, and `followed` are the references that led to it."""
    if not isinstance(schema, dict):
        raise JobError(f"{place} needs a schema that gives its `type`")
    types = []
    reference = schema.get("$ref")
    if reference:
        if reference in followed:
            raise JobError(f"{place} is recursive, and no column's type is")
        types.append(_type_of(resolve(reference, root), root, place, (*followed, reference)))
    values = _listed_values(schema)
    if values:
        return _common_type([pa.infer_type([value]) for value in values], place)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for option in schema.get(keyword, []):
            # An option with only constraints, such as `required`, adds no type.
            if _TYPE_KEYWORDS & option.keys():
                types.append(_type_of(option, root, place, followed))
    for name in _type_names(schema):
        if name == "object":
            if schema.get("properties") or not types:
                types.append(_struct_of(schema, root, place, followed))
        elif name == "array":
            if "items" in schema or not types:
                types.append(_list_of(schema, root, place, followed))
        elif name in _SCALARS:
            types.append(_SCALARS[name])
        else:
            advice = suggest(str(name), [*_SCALARS, "object", "array"]).rstrip(".")
            raise JobError(f"{place} has the unknown type '{name}'. {advice}")
    if not types:
        raise JobError(f"{place} needs a schema that gives its `type`")
    return _common_type(types, place)


def _listed_values(schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return schema["enum"]
    if "const" in schema:
        return [schema["const"]]
    return []


def _type_names(schema: dict[str, Any]) -> list[Any]:
    """Those under `type`, or else the one that other keywords imply."""
    if isinstance(schema.get("type"), list):
        return list(schema["type"])
    if "type" in schema:
        return [schema["type"]]
    if "properties" in schema:
        return ["object"]
    if "items" in schema:
        return ["array"]
    return []


def _struct_of(schema: Any, root: Any, place: str, followed: tuple[str, ...]) -> pa.DataType:
    if not schema.get("properties"):
        raise JobError(f"{place} needs `properties`, because a struct has fixed fields")
    fields = {}
    for name, field_schema in schema["properties"].items():
        fields[name] = _type_of(field_schema, root, f"'{name}'", followed)
    return pa.struct(fields)


def _list_of(schema: Any, root: Any, place: str, followed: tuple[str, ...]) -> pa.DataType:
    item_schemas = list(schema.get("prefixItems", []))
    if schema.get("items") or not item_schemas:
        item_schemas.append(schema.get("items"))
    item_place = f"each item of {place}"
    types = [_type_of(item_schema, root, item_place, followed) for item_schema in item_schemas]
    return pa.list_(_common_type(types, item_place))


def _common_type(types: list[pa.DataType], place: str) -> pa.DataType:
    schemas = [pa.schema({"value": value_type}) for value_type in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        listed = " or ".join(dict.fromkeys(map(str, types)))
        raise JobError(f"{place} may be {listed:.120}, and a column has one type") from None
