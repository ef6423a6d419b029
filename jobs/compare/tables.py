"""Puts a comparison into tables of text, for the terminal and for the page."""

import json
from typing import Any

from mmbatch.jobs.compare.comparison import Comparison, Side, TaskComparison
from mmbatch.jobs.compare.intervals import share_of
from mmbatch.jobs.report.summary import printable, state_of
from mmbatch.jobs.spec.answer_settings import settings_by_task

Table = list[list[str]]
"""Its first row names the outputs, and its first column the measures."""
WIDEST_CELL = 48


def table_of(task: TaskComparison, sides: list[Side]) -> Table:
    columns = [_cells(task, number, side) for number, side in enumerate(sides)]
    settings = [_settings(task, number, side) for number, side in enumerate(sides)]
    table = [[task.name, *(side.name for side in sides)]]
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [own.get(key) for own in settings]
        if any(value != values[0] for value in values):
            table.append([key, *map(_shown, values)])
    for measure in dict.fromkeys(name for own in reversed(columns) for name in own):
        cells = [own.get(measure, "") for own in columns]
        if any(cell not in ("", "0") for cell in cells):
            table.append([measure, *cells])
    return table


def notes_on(comparison: Comparison) -> list[str]:
    notes = []
    for side in comparison.sides:
        if side.row_count > comparison.paired + comparison.mismatched:
            notes.append(f"{side.name} has {side.row_count:,} rows; the others lack some of them.")
        if state_of(side.rows.report):
            notes.append(f"{side.name}: {state_of(side.rows.report)}")
    if comparison.mismatched:
        notes.append(
            f"At {comparison.mismatched:,} places the kept columns differ, so those rows are left "
            "out. Did the input change between the runs?"
        )
    has_label = any(task.label for side in comparison.sides for task in side.job.all_tasks.values())
    if has_label and not any(task.labelled for task in comparison.tasks):
        notes.append("Accuracy needs the `label` column among those that the job keeps.")
    return notes


def summarise_comparison(comparison: Comparison) -> str:
    lines = [f"Rows:    {comparison.paired:,} in common. Intervals have 95% confidence."]
    for task in comparison.tasks:
        table = [list(map(_one_line, row)) for row in table_of(task, comparison.sides)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    return "\n".join([*lines, "", *(f"Note:    {note}" for note in notes_on(comparison))])


def _cells(task: TaskComparison, number: int, side: Side) -> dict[str, str]:
    counts = task.counts[number]
    cells = {}
    if number and task.rows:
        share = share_of(counts["differing"], task.rows)
        interval = f"{share.low:.1%} to {share.high:.1%}"
        cells["Answers that differ"] = f"{counts['differing']:,} of {task.rows:,} ({interval})"
    accuracy, gain = task.accuracy(number), task.gain(number)
    if accuracy:
        cells["Accuracy"] = f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"
    if gain:
        value, low, high = (100 * one for one in gain)
        cells["Against the first, in points"] = f"{value:+.1f} ({low:+.1f} to {high:+.1f})"
    for name, reason in (("Failed", "error"), ("Cut off", "length"), ("Skipped", "skipped")):
        cells[name] = f"{counts[reason]:,}"
    if task.rows:
        cells["Prompt tokens a row"] = f"{counts['prompt_tokens'] / task.rows:,.1f}"
        cells["Output tokens a row"] = f"{counts['output_tokens'] / task.rows:,.1f}"
    report = side.rows.report
    if report["rows_answered"]:
        seconds = report["seconds"]["total"] - report["seconds"]["startup"]
        cells["Seconds a row, last run"] = f"{seconds / report['rows_answered']:.3g}"
        cells["Items encoded, last run"] = f"{report['media_encoded']:,}"
    return cells


def _settings(task: TaskComparison, number: int, side: Side) -> dict[str, Any]:
    name = task.columns[number].task
    own = side.job.all_tasks.get(name)
    settings = settings_by_task(side.rows.footer.settings).get(name, {})
    job = side.job.with_model_of(own) if own else side.job
    return settings | {"model": job.model, "revision": job.revision, "adapter": job.adapter}


def _shown(value: Any) -> str:
    if value is None:
        return "(the default)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _one_line(cell: str) -> str:
    """Paths and prompts mostly differ at their ends."""
    text = printable(" ".join(cell.split()))
    return text if len(text) <= WIDEST_CELL else f"…{text[1 - WIDEST_CELL :]}"
