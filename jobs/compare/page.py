"""The page of a comparison: its tables, and the first rows that differ."""

from pathlib import Path

from mmbatch.jobs.compare.comparison import Comparison
from mmbatch.jobs.compare.tables import notes_on, table_of
from mmbatch.jobs.report.page import read_input, save_page, template
from mmbatch.jobs.report.survey import id_of


def write_comparison(comparison: Comparison, target: Path | None, source: str | None) -> Path:
    """`source` is where the first output's input is now, if not where it was."""
    first = comparison.sides[0]
    footer = first.rows.footer
    rows = {id_of(one.row): one.row for task in comparison.tasks for one in task.differences}
    asked, note = read_input(first.rows.report, footer, rows, first.output, source)
    tasks = []
    for task in comparison.tasks:
        number = footer.tasks.index(task.columns[0])
        cards = []
        for difference in task.differences:
            own = asked.get(id_of(difference.row))
            cards.append(
                {
                    "name": footer.rows.name_of(difference.row),
                    "file": difference.row.get("path"),
                    "thumbnails": own.thumbnails if own else [],
                    "prompt": own.prompts[number][-1:] if own else [],
                    "answers": difference.answers,
                    "label": difference.label,
                }
            )
        tasks.append({"task": task, "table": table_of(task, comparison.sides), "cards": cards})
    notes = [*notes_on(comparison), *filter(None, [note])]
    page = template("comparison.html").render(comparison=comparison, tasks=tasks, notes=notes)
    return save_page(page, target, first.output, "comparison.html")
