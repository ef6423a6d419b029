"""Changes the values that lie inside Arrow's structs, lists and maps, at any depth."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Place = tuple[int | str, ...]
"""The way from a column to values inside it: names of fields, `ELEMENT`, `KEY` and `ITEM`."""
ELEMENT, KEY, ITEM = range(3)

Change = Callable[[pa.Array, Place], pa.Array]

_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


# Not Array.cast: it can't treat two places differently, nor reach into every type.
def change_leaves(array: pa.Array, change: Change, place: Place = ()) -> pa.Array:
    """Calls `change` for each array that is no container, depth first. A dictionary is a leaf.

    What holds no changed leaf comes back as it is. An extension type that holds one gives way to
    its storage.
    """
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        storage = array.storage
        changed = change_leaves(storage, change, place)
        return array if changed is storage else changed
    if pa.types.is_struct(kind) and kind.num_fields:
        return _change_struct(array, change, place)
    if pa.types.is_map(kind):
        return _change_map(array, change, place)
    if _is_list(kind):
        return _change_list(array, change, place)
    return change(array, place)


def leaves_of(array: pa.Array) -> list[tuple[Place, pa.Array]]:
    leaves = []

    def note(leaf: pa.Array, place: Place) -> pa.Array:
        leaves.append((place, leaf))
        return leaf

    change_leaves(array, note)
    return leaves


def empty(kind: pa.DataType) -> pa.Array:
    """What a change makes of this array is what it makes of the type."""
    # Not pa.nulls or pa.array: for some nested types they fail, or give an invalid array.
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, empty(kind.storage_type))
    if pa.types.is_dictionary(kind):
        indices, values = empty(kind.index_type), empty(kind.value_type)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=kind.ordered)
    if not kind.num_fields:
        return pa.nulls(0, kind)
    children = [empty(kind.field(index).type) for index in range(kind.num_fields)]
    if pa.types.is_run_end_encoded(kind):
        return pa.RunEndEncodedArray.from_arrays(*children, kind)
    buffers = [None] + [pa.py_buffer(bytes(8))] * (kind.num_buffers - 1)
    return pa.Array.from_buffers(kind, 0, buffers, children=children)


def expanded(array: pa.Array) -> pa.Array:
    """The same values without views and run ends, from which Arrow can't pick rows."""
    return change_leaves(array, _expand)


# Not Array.cast: it garbles a `list<null>` inside a struct, and rounds decimals to floats.
def widened(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """As a type that holds its values, such as one with more fields. Raises if it doesn't."""
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if isinstance(array.type, pa.BaseExtensionType):
        return widened(array.storage, kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        children = []
        for field in kind:
            is_present = field.name in array.type.names
            child = array.field(field.name) if is_present else pa.nulls(len(array))
            children.append(widened(child, field.type))
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=_nulls(array))
    if pa.types.is_map(kind) and pa.types.is_map(array.type):
        offsets, entries = _list_contents(array)
        keys = widened(entries.field(0), kind.key_type)
        items = widened(entries.field(1), kind.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, kind, mask=_nulls(array))
    if _is_list(kind) and _is_list(array.type):
        offsets, values = _list_contents(array)
        return _list_of(kind, offsets, widened(values, kind.value_type), _nulls(array))
    cast = array.cast(kind)
    if pa.types.is_decimal(array.type) and not cast.cast(array.type).equals(array):
        raise pa.ArrowInvalid("a decimal would lose digits")
    return cast


def union_members(union: pa.Array) -> list[pa.Array]:
    """An array for each member, as long as the union, and null in the rows of the others."""
    codes = buffer_values(union, 1, np.dtype("i1"))
    rows = np.arange(len(union))
    if union.type.mode == "dense":
        rows = buffer_values(union, 2, np.dtype("i4"))
    members = []
    for index, code in enumerate(union.type.type_codes):
        members.append(_pick(union.field(index), rows, nulls=codes != code))
    return members


def buffer_values(array: pa.Array, buffer: int, dtype: np.dtype) -> np.ndarray:
    """pyarrow offers no other way to an interval's fields, or to the codes of a union's slice."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[buffer], dtype, len(array), array.offset * dtype.itemsize)


def change_fields(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """Changes this field and all inside it, but for the field of a map's keys."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct([change_fields(child, change) for child in kind])
    elif pa.types.is_map(kind):
        key_type = change_fields(kind.key_field, change).type
        kind = pa.map_(key_type, change_fields(kind.item_field, change), kind.keys_sorted)
    elif _is_list(kind):
        kind = _list_type(kind, change_fields(kind.value_field, change))
    return change(field.with_type(kind))


def _expand(leaf: pa.Array, place: Place) -> pa.Array:
    kind = leaf.type
    if kind in list(_WITHOUT_VIEWS):  # some types can't be hashed
        return leaf.cast(_WITHOUT_VIEWS[kind])
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(leaf.offset, leaf.offset + len(leaf))
        run_ends = leaf.run_ends.to_numpy()
        return _pick(leaf.values, np.searchsorted(run_ends, rows.astype(run_ends.dtype), "right"))
    if pa.types.is_union(kind):
        codes = pa.array(buffer_values(leaf, 1, np.dtype("i1")))
        names = [field.name for field in kind]
        return pa.UnionArray.from_sparse(codes, union_members(leaf), names, kind.type_codes)
    if pa.types.is_dictionary(kind):
        values = leaf.dictionary
        changed = expanded(values)
        if changed is not values:
            return pa.DictionaryArray.from_arrays(leaf.indices, changed, ordered=kind.ordered)
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        sizes = pc.list_value_length(leaf).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        shifts = np.repeat(leaf.offsets.to_numpy() - offsets[:-1], sizes)
        values = _pick(leaf.values, np.arange(offsets[-1]) + shifts)
        return pa.LargeListArray.from_arrays(offsets, values, mask=_nulls(leaf))
    if pa.types.is_fixed_size_list(kind):  # of size 0, which Parquet misreads
        values = expanded(empty(kind.value_type))
        return pa.ListArray.from_arrays([0] * (len(leaf) + 1), values, mask=_nulls(leaf))
    return leaf


def _pick(array: pa.Array, rows: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """These rows, expanded. `array` may serve a whole table, so only their stretch is touched."""
    used = rows if nulls is None else rows[~nulls]
    if not len(used):
        return expanded(empty(array.type)).take(pa.nulls(len(rows), pa.int64()))
    first = used.min()
    return expanded(array[first : used.max() + 1]).take(pa.array(rows - first, mask=nulls))


def _change_struct(array: pa.Array, change: Change, place: Place) -> pa.Array:
    fields = []
    children = []
    is_changed = False
    for index, field in enumerate(array.type):
        child = array.field(index)
        changed = change_leaves(child, change, (*place, field.name))
        is_changed |= changed is not child
        fields.append(_field_for(field, changed))
        children.append(changed)
    if not is_changed:
        return array
    return pa.StructArray.from_arrays(children, fields=fields, mask=_nulls(array))


def _change_list(array: pa.Array, change: Change, place: Place) -> pa.Array:
    offsets, values = _list_contents(array)
    changed = change_leaves(values, change, (*place, ELEMENT))
    if changed is values:
        return array
    kind = _list_type(array.type, _field_for(array.type.value_field, changed))
    return _list_of(kind, offsets, changed, _nulls(array))


def _change_map(array: pa.Array, change: Change, place: Place) -> pa.Array:
    offsets, entries = _list_contents(array)
    keys, items = entries.field(0), entries.field(1)
    changed_keys = change_leaves(keys, change, (*place, KEY))
    changed_items = change_leaves(items, change, (*place, ITEM))
    if changed_keys is keys and changed_items is items:
        return array
    kind = pa.map_(changed_keys.type, changed_items.type, array.type.keys_sorted)
    return pa.MapArray.from_arrays(offsets, changed_keys, changed_items, kind, mask=_nulls(array))


def _field_for(field: pa.Field, array: pa.Array) -> pa.Field:
    if array.type == field.type:
        return field
    return pa.field(field.name, array.type)


def _is_list(kind: pa.DataType) -> bool:
    """Views and lists of size 0 count as leaves, until they are expanded."""
    if pa.types.is_fixed_size_list(kind):
        return bool(kind.list_size)
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _list_type(like: pa.DataType, element: pa.Field) -> pa.DataType:
    if pa.types.is_fixed_size_list(like):
        return pa.list_(element, like.list_size)
    return pa.list_(element) if pa.types.is_list(like) else pa.large_list(element)


def _list_of(
    kind: pa.DataType, offsets: pa.Array, values: pa.Array, nulls: pa.Array | None
) -> pa.Array:
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(values, type=kind, mask=nulls)
    lists = pa.ListArray if pa.types.is_list(kind) else pa.LargeListArray
    return lists.from_arrays(offsets, values, kind, mask=nulls)


def _list_contents(lists: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Offsets from 0, and the values that they point into."""
    if pa.types.is_fixed_size_list(lists.type):
        offsets = np.arange(lists.offset, lists.offset + len(lists) + 1) * lists.type.list_size
    else:
        offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, "i4")
    return pa.array(offsets - offsets[0]), lists.values[offsets[0] : offsets[-1]]


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None
