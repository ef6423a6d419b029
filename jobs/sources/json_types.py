"""Finds the Arrow type that holds all the values of a JSON column unchanged."""

from typing import Any

import pyarrow as pa

MOST_DEPTH = 16
MOST_FIELDS = 256

Shape = Any
"""What a column's values have in common so far: None if all are null, a scalar's Python type,
`_BIG_INT`, `[shape]`, `{name: shape}`, or `_MIXED`."""
_BIG_INT = "big int"  # integers that a float can't hold
_MIXED = "mixed"  # values with no Arrow type in common

_SCALAR_TYPES = {
    None: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    _BIG_INT: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
}


# Not pyarrow.unify_schemas: it makes floats of big integers and of `true` in a list of numbers.
def widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that holds `value` too. Lists and dicts in `shape` are changed in place."""
    if value is None or shape is _MIXED:
        return shape
    if isinstance(value, list):
        return _widen_list(shape, value, depth)
    if isinstance(value, dict):
        return _widen_struct(shape, value, depth)

    scalar: Shape = type(value)
    if scalar is int and abs(value) > 2**53:
        scalar = _BIG_INT if abs(value) < 2**63 else _MIXED
    if shape is None or shape is scalar:
        return scalar
    if shape is int and scalar in (float, _BIG_INT):
        return scalar
    if scalar is int and shape in (float, _BIG_INT):
        return shape
    return _MIXED


def _widen_list(shape: Shape, elements: list[Any], depth: int) -> Shape:
    if shape is None:
        shape = [None]
    if depth >= MOST_DEPTH or not isinstance(shape, list):
        return _MIXED
    for element in elements:
        shape[0] = widen(shape[0], element, depth + 1)
    return shape


def _widen_struct(shape: Shape, fields: dict[str, Any], depth: int) -> Shape:
    if shape is None:
        shape = {}
    if depth >= MOST_DEPTH or not isinstance(shape, dict):
        return _MIXED
    for name, value in fields.items():
        shape[name] = widen(shape.get(name), value, depth + 1)
    if len(shape) > MOST_FIELDS:
        return _MIXED
    return shape


def arrow_type(shape: Shape) -> pa.DataType | None:
    """None if the values are mixed at any depth."""
    if isinstance(shape, list):
        element_type = arrow_type(shape[0])
        if element_type is None:
            return None
        return pa.list_(element_type)
    if isinstance(shape, dict):
        field_types = {name: arrow_type(field) for name, field in shape.items()}
        if not field_types:  # Parquet has no struct without fields
            return None
        if any(field_type is None for field_type in field_types.values()):
            return None
        return pa.struct(field_types)
    return _SCALAR_TYPES.get(shape)
