"""Chooses an export's format, refuses what is wrong, and says what became of the rows."""

import os
from contextlib import closing
from pathlib import Path

import pyarrow.compute as pc

from mmbatch.jobs.export.answers import choose_column
from mmbatch.jobs.export.names import FileNames
from mmbatch.jobs.export.openai import write_openai
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.export.per_file import ENDINGS, PerFile
from mmbatch.jobs.export.tables import write_csv, write_jsonl, write_parquet
from mmbatch.jobs.export.writing import Counts, new_file, refuse_to_replace
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.report.summary import cut_off_note, state_of
from mmbatch.jobs.spec.locations import is_url, without_secrets
from mmbatch.models.errors import JobError, suggest

TABLES = {"parquet": write_parquet, "jsonl": write_jsonl, "csv": write_csv}
FORMATS = (*TABLES, "openai", *ENDINGS)
FAILED_ROWS = {
    **dict.fromkeys(TABLES, "They are in the file, each with its `error`."),
    "openai": "They are in the file, as errors.",
    "sidecars": "They have no file.",
    "text": "A failed excerpt is marked in its file's text. A file with no answer is left out.",
    **dict.fromkeys(["srt", "vtt"], "They have no subtitles."),
}


def export_output(
    output: str,
    to: str,
    form: str | None = None,
    *,
    column: str | None = None,
    name_column: str | None = None,
    overwrite: bool = False,
) -> Counts:
    target = export_target(output, to)
    form = _format(form, target)
    if form not in ENDINGS:
        if target.is_dir():
            raise JobError(f"{target} is a folder, and `{form}` is one file. Name that file.")
        if not overwrite:
            refuse_to_replace(target)
    try:
        with closing(OrderedRows(output)) as rows:
            is_whole_row = form in TABLES and column is None
            chosen = None if is_whole_row else choose_column(rows, column)
            counts = _count(rows, chosen.task if chosen and form not in TABLES else AnswerColumns())
            if chosen and form in ENDINGS:
                per_file = PerFile(rows, form, chosen, FileNames(rows, name_column))
                per_file.write(target, counts, overwrite=overwrite)
            else:
                with new_file(target) as stream:
                    if chosen and form == "openai":
                        write_openai(rows, chosen, stream)
                    else:
                        TABLES[form](rows, stream)
                counts.files = 1
    except OSError as error:
        raise JobError(f"Can't write {error.filename or target}: {error.strerror}.") from error
    _add_notes(counts, form, rows)
    return counts


def export_target(output: str, to: str) -> Path:
    if is_url(to) or not to.strip():
        raise JobError(f"--to must be a path on this machine, not '{without_secrets(to)}'.")
    target = Path(os.path.expanduser(to))
    if Path(os.path.realpath(target)).is_relative_to(os.path.realpath(output)):
        raise JobError(f"{to} lies in the output, which would then not read as one table.")
    return target


def _format(form: str | None, target: Path) -> str:
    if form is None:
        form = target.suffix[1:].lower().replace("ndjson", "jsonl")
        if form not in TABLES:
            raise JobError(f"Pass --format, with one of {', '.join(FORMATS)}.")
    if form.lower() not in FORMATS:
        raise JobError(f"There is no format '{form}'. {suggest(form, FORMATS)}")
    return form.lower()


def _count(rows: OrderedRows, task: AnswerColumns) -> Counts:
    counts = Counts()
    for table in rows.tables():
        reasons = table[task.outcome("finish_reason")]
        counts.rows += len(table)
        counts.failed += len(table) - table[task.outcome("error")].null_count
        counts.skipped += len(reasons.filter(pc.starts_with(reasons, "skipped")))
        counts.cut_off += len(reasons.filter(pc.starts_with(reasons, "length")))
    return counts


def _add_notes(counts: Counts, form: str, rows: OrderedRows) -> None:
    if counts.failed:
        counts.notes.append(f"The run has failed rows. {FAILED_ROWS[form]}")
    if counts.skipped and form in ENDINGS:
        counts.notes.append(f"`when` skipped {counts.skipped:,} of the rows, so they have no text.")
    if counts.cut_off:
        counts.notes.append(cut_off_note(counts.cut_off))
    if rows.report and not rows.report["finished"]:
        counts.notes.append(f"Rows may be missing. {state_of(rows.report)}")
