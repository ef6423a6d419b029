"""Reads an object that a Python caller gives: an Arrow table, a pandas frame or a dataset."""

import io
import os
import sys
from collections.abc import Iterator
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
    if pandas and isinstance(source, pandas.DataFrame):
        return _open_table(_frame_as_table(source))
    if isinstance(source, pa.Table):
        return _open_table(source)
    raise JobError(
        "`input` must be a path, a pyarrow.Table, a datasets.Dataset or a pandas frame, "
        f"not {type(source).__name__}."
    )


def _frame_as_table(frame: Any) -> pa.Table:
    has_named_index = any(name is not None for name in frame.index.names)
    frame = frame.copy(deep=False)
    try:
        for position, dtype in enumerate(frame.dtypes):
            if dtype == np.object_ and any(map(_has_no_arrow_form, frame.iloc[:, position])):
                frame.isetitem(position, frame.iloc[:, position].map(_with_arrow_form))
        return pa.Table.from_pandas(frame, preserve_index=has_named_index)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise JobError(f"The input frame has no Arrow form: {cause_of(error)}") from error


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
