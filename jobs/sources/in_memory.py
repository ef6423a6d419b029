"""Reads an object that a Python caller gives: a table, a frame, a dataset or a list of dicts."""

import io
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mmbatch.jobs.sources.huggingface import open_dataset
from mmbatch.jobs.sources.rows import BATCH_ROWS, Rows
from mmbatch.jobs.spec.input_settings import DatasetSettings
from mmbatch.models.errors import JobError, cause_of


def open_object(source: Any, settings: DatasetSettings) -> Rows:
    # A caller with such an object has imported its library; nobody else should pay for that.
    datasets = sys.modules.get("datasets")
    pandas = sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return open_dataset(source, settings, Path.cwd())
    polars = sys.modules.get("polars")
    try:
        if pandas and isinstance(source, pandas.DataFrame):
            return _open_table(_pandas_as_table(source))
        if polars and isinstance(source, polars.DataFrame):
            return _open_table(_polars_as_table(source, polars))
        if is_list_of_rows(source):
            return _open_table(_rows_as_table(source))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise JobError(f"The input frame has no Arrow form: {cause_of(error)}") from error
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _open_table(pa.table(source))
    raise JobError(
        "`input` must be a path, a pyarrow.Table, a datasets.Dataset, a pandas or polars frame, "
        f"or a list of dicts, not {type(source).__name__}."
    )


def is_list_of_rows(source: Any) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source)


def _pandas_as_table(frame: Any) -> pa.Table:
    has_named_index = any(name is not None for name in frame.index.names)
    frame = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if dtype == np.object_ and any(map(_has_no_arrow_form, frame.iloc[:, position])):
            cells = np.empty(len(frame), object)
            for row, cell in enumerate(_with_one_form(list(frame.iloc[:, position]))):
                cells[row] = cell
            frame.isetitem(position, cells)
    return pa.Table.from_pandas(frame, preserve_index=has_named_index)


def _polars_as_table(frame: Any, polars: Any) -> pa.Table:
    columns = {}
    for column in frame.iter_columns():
        is_object = column.dtype == polars.Object
        columns[column.name] = _column_of(column.to_list()) if is_object else column.to_arrow()
    return pa.table(columns)


def _rows_as_table(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({str(name): _column_of([row.get(name) for row in rows]) for name in names})


def _column_of(cells: list[Any]) -> pa.Array:
    is_plain = not any(map(_has_no_arrow_form, cells))
    return pa.array(cells if is_plain else _with_one_form(cells), from_pandas=True)


def _with_one_form(cells: list[Any]) -> list[Any]:
    """Among images, arrays or stretches, which become structs, so do paths and bytes."""
    cells = list(map(_with_arrow_form, cells))
    if not any(isinstance(cell, dict) for cell in cells):
        return cells
    keys: dict[type, str] = {str: "path", bytes: "bytes"}
    return [{keys[type(cell)]: cell} if type(cell) in keys else cell for cell in cells]


def _has_no_arrow_form(cell: Any) -> bool:
    if isinstance(cell, str | bytes | int | float | None):
        return False
    if isinstance(cell, dict):
        return any(map(_has_no_arrow_form, cell.values()))
    if isinstance(cell, list | tuple):
        return _has_no_arrow_form(next((inner for inner in cell if inner is not None), None))
    if isinstance(cell, np.ndarray | np.generic):
        return cell.ndim > 1
    return isinstance(cell, os.PathLike) or _is_image(cell) or hasattr(cell, "__dlpack__")


def _with_arrow_form(cell: Any) -> Any:
    """Pillow images and arrays take the forms that Daft gives them."""
    if not _has_no_arrow_form(cell):
        return cell
    if isinstance(cell, dict):
        return {key: _with_arrow_form(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_with_arrow_form, cell))
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if _is_image(cell):
        return _image_struct(cell)
    array = np.asarray(cell)
    return {"data": array.ravel(), "shape": list(array.shape)}


def _is_image(cell: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(cell, pillow.Image)


def _image_struct(image: Any) -> dict[str, Any]:
    """Its pixels, and not the file that it came from, since it may have been drawn on."""
    from PIL import ImageOps

    try:
        image = ImageOps.exif_transpose(image)
    except (OSError, ValueError):  # its file is cut off or closed; without pixels, its row fails
        return {"data": np.zeros(0, np.uint8), "height": 0, "width": 0, "channel": 0}
    profile = image.info.get("icc_profile") or None
    if image.mode.startswith(("I", "F", "CMYK")):  # only the decoder knows how to show these
        file = io.BytesIO()
        image.save(file, "TIFF", compression="raw", icc_profile=profile)
        return {"bytes": file.getvalue()}
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    return {
        "data": np.asarray(image).ravel(),
        "height": image.height,
        "width": image.width,
        "channel": len(image.mode),
        "icc_profile": profile,
    }


def _open_table(table: pa.Table) -> Rows:
    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        yield from table.select(names).to_batches(BATCH_ROWS)

    return Rows(table.schema, read, Path.cwd(), len(table))
