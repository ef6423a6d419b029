"""`mmbatch.map` and `mmbatch.read`."""

import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import pyarrow as pa

from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.notebook.frames import with_answers
from mmbatch.jobs.output.parts import own_columns
from mmbatch.jobs.report.summary import cut_off_note, state_of
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.job import INLINE, Job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.errors import JobError

logger = logging.getLogger("mmbatch")


def read_output(output: str | os.PathLike[str]) -> pa.Table:
    with closing(OrderedRows(os.path.expanduser(output))) as rows:
        if rows.report and not rows.report["finished"]:
            logger.warning("Rows may be missing. %s", state_of(rows.report))
        return _whole(rows)


def map_frame(
    frame: Any, given: str | os.PathLike[str] | Mapping[str, Any] | Job | None, keys: dict[str, Any]
) -> Any:
    if isinstance(frame, str | os.PathLike | Mapping):
        raise JobError(
            "`map` takes a pandas or polars frame, an Arrow table, a dataset or a list of dicts, "
            f"not {type(frame).__name__}. For files, use `mmbatch.run` and `mmbatch.read`."
        )
    job = load_job(given, keys | {"input": frame})
    if job.shard:
        raise JobError("`map` gives all rows back, so it takes no `shard`.")
    if isinstance(frame, list | tuple) and not frame:  # it has no columns for the prompt
        return []
    with tempfile.TemporaryDirectory(prefix="mmbatch-") as folder:
        changes: dict[str, Any] = {}
        if "scheduler" not in job.model_fields_set and not job.used_server:
            changes["scheduler"] = INLINE  # so that the model can stay for the next call
        if not job.output:
            changes |= {"output": folder, "keep": []}
        job = job.model_copy(update=changes)
        report = run_job(job, keeps_model=True)
        assert job.output
        with closing(OrderedRows(job.output)) as rows:
            table = _whole(rows)
            names = own_columns(rows.footer.tasks, rows.footer.rows)
            hashes = ["request_hash", *(task.outcome("request_hash") for task in rows.footer.tasks)]
    _warn_of_rows(report)
    answers = table.select([name for name in names if name not in ("row_index", *hashes)])
    return with_answers(frame, table["row_index"].to_pylist(), answers.replace_schema_metadata())


def _whole(rows: OrderedRows) -> pa.Table:
    return pa.concat_tables([*rows.tables()] or [rows.schema.empty_table()])


def _warn_of_rows(report: dict[str, Any]) -> None:
    """A caller of `map` sees no summary."""
    if report["rows_failed"]:
        logger.warning(
            "%d of %d rows failed, and `error` says why. The commonest cause: %r",
            report["rows_failed"],
            report["rows"],
            next(iter(report["errors"])),
        )
    if report["rows_cut_off"]:
        logger.warning(cut_off_note(report["rows_cut_off"]))
