"""`mmbatch duplicates`: gives each row a group, and keeps the first row of each."""

import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3
from numpy.typing import NDArray

from mmbatch.jobs.export.export import export_target
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.export.writing import new_file, refuse_to_replace
from mmbatch.jobs.output.parts import kept_names
from mmbatch.jobs.vectors.embeddings import (
    check_holds_embeddings,
    check_libraries,
    describing_columns,
    vectors_in,
)
from mmbatch.models.errors import JobError

Numbers = NDArray[np.int64]
OWN_COLUMNS = ["group", "keep"]


class Found(NamedTuple):
    rows: int
    groups: int  # of more than one row
    left_out: int  # rows that are not kept
    without_vector: int


class _Read(NamedTuple):
    """All but `rows` has an entry for each row with a vector."""

    rows: int
    numbers: Numbers  # among all rows
    vectors: NDArray[np.float16]
    digests: Numbers  # equal for equal vectors
    hashes: NDArray[np.uint8]
    has_hash: NDArray[np.bool_]


def write_duplicates(output: str, to: str, cosine: float | None, *, overwrite: bool) -> Found:
    check_libraries("duplicates")
    target = export_target(output, to)
    if target.suffix.lower() != ".parquet" or target.is_dir():
        raise JobError(f"--to names the Parquet file to write, such as groups.parquet, not {to}.")
    if not overwrite:
        refuse_to_replace(target)
    try:
        with closing(OrderedRows(output)) as rows, tempfile.TemporaryFile() as scratch:
            check_holds_embeddings(rows.footer, output)
            if cosine is None and not rows.footer.tasks[0].perceptual_hash:
                raise JobError(
                    "Only the embeddings of images by SigLIP or CLIP have the `perceptual_hash` "
                    "that tells copies. For these, pass a least cosine, such as --cosine 0.98."
                )
            read = _read(rows, scratch)
            firsts = np.arange(read.rows)
            if len(read.numbers):
                firsts[read.numbers] = read.numbers[_first_of_groups(read, cosine)]
            _write(rows, firsts, target)
    except OSError as error:
        raise JobError(f"Can't write {error.filename or target}: {error.strerror}.") from error
    sizes = np.bincount(firsts)
    kept = int(np.count_nonzero(sizes))
    return Found(read.rows, int((sizes > 1).sum()), read.rows - kept, read.rows - len(read.numbers))


def _read(rows: OrderedRows, scratch: BinaryIO) -> _Read:
    """The vectors go to `scratch`, at half their size."""
    count = width = 0
    numbers = [np.empty(0, np.int64)]
    digests = bytearray()
    hashes = bytearray()
    has_hash = bytearray()
    for table in rows.tables():
        own, vectors = vectors_in(table)
        width = max(width, vectors.shape[1])
        scratch.write(vectors.astype(np.float16).tobytes())
        digests += b"".join(blake3(vector.tobytes()).digest(8) for vector in vectors)
        texts = [None] * len(own)
        if rows.footer.tasks[0].perceptual_hash:
            texts = table["perceptual_hash"].take(own).to_pylist()
        hashes += bytes.fromhex("".join(text or "0" * 16 for text in texts))
        has_hash += bytes(text is not None for text in texts)
        numbers.append(own + count)
        count += len(table)
    scratch.flush()
    stored = np.empty((0, 0), np.float16)
    if width:
        stored = np.memmap(scratch, np.float16, "r", shape=(len(has_hash), width))
    return _Read(
        count,
        np.concatenate(numbers),
        stored,
        np.frombuffer(digests, np.int64),
        np.frombuffer(hashes, np.uint8).reshape(-1, 8),
        np.frombuffer(has_hash, np.bool_),
    )


def _first_of_groups(read: _Read, cosine: float | None) -> Numbers:
    from mmbatch.jobs.vectors.neighbours import copies, look_alikes

    # Equal vectors are searched once, or a thousand of them would hide all other neighbours.
    _, distinct, which = np.unique(read.digests, return_index=True, return_inverse=True)
    pairs = [(np.arange(len(which)), distinct[which])]
    distinct = np.sort(distinct)
    hashed = distinct[read.has_hash[distinct]]
    pairs += copies(read.vectors, hashed, read.hashes[hashed])
    if cosine is not None:
        pairs += look_alikes(read.vectors, distinct, cosine)
    return _first_connected(len(which), pairs)


def _first_connected(count: int, pairs: Iterable[tuple[Numbers, Numbers]]) -> Numbers:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ones, others = map(np.concatenate, zip(*pairs, strict=True))
    graph = coo_array((np.ones(len(ones), bool), (ones, others)), shape=(count, count))
    _, labels = connected_components(graph, directed=False)
    return np.asarray(np.unique(labels, return_index=True)[1][labels])


def _write(rows: OrderedRows, firsts: Numbers, target: Path) -> None:
    """Groups are numbered from 0, in the order of their first rows."""
    columns = {
        "group": np.unique(firsts, return_inverse=True)[1],
        "keep": firsts == np.arange(len(firsts)),
    }
    names = kept_names(describing_columns(rows.footer, rows.schema), OWN_COLUMNS)

    def with_groups(table: pa.Table, start: int) -> pa.Table:
        table = table.select(list(names)).rename_columns(list(names.values()))
        for name, values in columns.items():
            table = table.append_column(name, pa.array(values[start : start + len(table)]))
        return table

    schema = with_groups(rows.schema.empty_table(), 0).schema
    with new_file(target) as stream, pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        start = 0
        for table in rows.tables():
            writer.write_table(with_groups(table, start))
            start += len(table)
