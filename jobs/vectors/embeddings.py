"""Reads an output of embeddings."""

from importlib.util import find_spec

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmbatch.jobs.output.parts import Footer
from mmbatch.models.errors import JobError

Vectors = NDArray[np.float32]


def check_libraries(command: str) -> None:
    if not (find_spec("faiss") and find_spec("scipy")):
        raise JobError(
            f"`mmbatch {command}` needs the extra 'vectors'. "
            'In a clone of mmbatch: pip install ".[vectors]"'
        )


def check_holds_embeddings(footer: Footer, shown: str) -> None:
    if footer.tasks[0].form != "embedding":
        raise JobError(
            f"{shown} holds answers. Write embeddings with `mmbatch encode --embeddings DIR`."
        )


def describing_columns(footer: Footer, schema: pa.Schema) -> list[str]:
    """Those that say which row it is: its indices and the kept columns."""
    return [name for name in schema.names if name not in footer.tasks[0].names]


def vectors_in(table: pa.Table) -> tuple[NDArray[np.intp], Vectors]:
    """Of the rows that have one, with their numbers in the table."""
    column = table["embedding"].combine_chunks()
    rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    values = column.drop_null().flatten().to_numpy()
    return rows, values.reshape(len(rows), len(values) // max(len(rows), 1))
