"""`mmbatch search`: the rows whose vectors are nearest to a query's. It compares with them all."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.parts import Footer, stored_part
from mmbatch.jobs.report.stored import read_report
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.job import INLINE
from mmbatch.jobs.spec.load import load_job
from mmbatch.jobs.spec.model_keys import ModelKeys
from mmbatch.jobs.vectors.embeddings import (
    Vectors,
    check_holds_embeddings,
    check_libraries,
    describing_columns,
    vectors_in,
)
from mmbatch.models.checkpoint import family_of
from mmbatch.models.errors import JobError
from mmbatch.pipeline.media.sniff import MODALITIES, modality_of_name
from mmbatch.pipeline.protocol import Mode

ROWS_AT_ONCE = 8192


def search(output: str, query: str, top: int, model: str | None = None) -> list[dict[str, Any]]:
    """The best rows first, each with its cosine as `score`. `model` is where that is now."""
    check_libraries("search")
    import faiss

    folder = OutputFiles(output)
    footer = _footer_of(folder)
    check_holds_embeddings(footer, folder.shown)
    job = read_report(folder)["job"]
    vector = _vector_of(query, job | {"model": model or job["model"]}, footer, folder.shown)
    best: list[tuple[float, dict[str, Any]]] = []
    for table in _tables(folder):
        rows, vectors = vectors_in(table)
        if not len(rows):
            continue
        scores, found = faiss.knn(vector, vectors, min(top, len(rows)), faiss.METRIC_INNER_PRODUCT)
        described = table.select(describing_columns(footer, table.schema)).take(rows[found[0]])
        best += zip(scores[0].tolist(), described.to_pylist(), strict=True)
        best = sorted(best, key=lambda pair: (-pair[0], pair[1]["row_index"]))[:top]
    return [_with_score(row, score) for score, row in best]


def _with_score(row: dict[str, Any], score: float) -> dict[str, Any]:
    if "score" in row:
        row["input_score"] = row.pop("score")
    return row | {"score": score}


def _footer_of(folder: OutputFiles) -> Footer:
    for name in folder.parts():
        with stored_part(folder, name) as part:
            if part.footer.answers:
                return part.footer
    raise JobError(f"{folder.shown} holds no embeddings that mmbatch wrote.")


def _tables(folder: OutputFiles) -> Iterator[pa.Table]:
    for name in folder.parts():
        with stored_part(folder, name) as part:
            for batch in part.file.iter_batches(ROWS_AT_ONCE):
                yield pa.Table.from_batches([batch])


def _vector_of(query: str, job: dict[str, Any], footer: Footer, shown: str) -> Vectors:
    """By a job of one row, with the settings that made the others."""
    kind, cell = _kind_of(query)
    if kind == "text" and not family_of(job["model"], job["revision"]).embeds:
        raise JobError(
            f"Words can't search the embeddings of {job['model']}. Give a file as the query, or "
            "write them with a SigLIP or CLIP model, such as google/siglip-base-patch16-224."
        )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # as on a worker
    keys = {key: job[key] for key in (*ModelKeys.model_fields, "precision") if key in job}
    with tempfile.TemporaryDirectory(prefix="mmbatch-") as temporary:
        keys |= {
            "input": pa.table({"query": [cell]}),
            "prompt": "{query}",
            "media": {"query": kind},
            "output": os.path.join(temporary, "output"),
            "store": os.path.join(temporary, "store"),
            "scheduler": INLINE,
            "progress": False,
        }
        report = run_job(load_job(keys, {}), Mode.EMBED)
        if report["rows_failed"]:
            raise JobError(f"The query can't be used: {next(iter(report['errors']))}")
        own = OutputFiles(keys["output"])
        if _footer_of(own).settings["model"] != footer.settings["model"]:
            raise JobError(
                f"The files of {job['model']} are not those that made the embeddings in {shown}. "
                "Pass --model with that model, or write the embeddings again."
            )
        return np.ascontiguousarray(vectors_in(next(_tables(own)))[1])


def _kind_of(query: str) -> tuple[str, str]:
    """With the cell that stands for it. What is named like media must be there."""
    if not query.strip():
        raise JobError("The query is empty. Give words, or the path of an image.")
    path = os.path.abspath(os.path.expanduser(query))
    modality = modality_of_name(query)
    if modality not in MODALITIES:
        is_file = os.sep in query and os.path.isfile(path)
        return ("image", path) if is_file else ("text", query)
    if "://" in query:
        return str(modality), query
    if not os.path.isfile(path):
        raise JobError(f"The query is named like a file, and there is none at {path}.")
    return str(modality), path
