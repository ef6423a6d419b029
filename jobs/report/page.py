"""Puts the page together. Jinja escapes every value, and the page allows no script at all."""

import json
import logging
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.names import OWN
from mmbatch.jobs.output.parts import Footer
from mmbatch.jobs.output.row_columns import WHOLE_ROWS, clock
from mmbatch.jobs.report.charts import Bar, bars_of, matrix_of
from mmbatch.jobs.report.gallery import Asked, Gallery
from mmbatch.jobs.report.step_lines import cascade_lines, model_names
from mmbatch.jobs.report.stored import read_report
from mmbatch.jobs.report.summary import backend_name, duration, scores_by_task, state_of
from mmbatch.jobs.report.survey import Distribution, RowId, Survey, id_of
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job
from mmbatch.jobs.spec.locations import Location, is_url, without_secrets
from mmbatch.models.errors import JobError, cause_of

MISTAKES_SHOWN = 12
CAUSES_SHOWN = 20
SHARDS_SHOWN = 64
logger = logging.getLogger("mmbatch")


class Saving(NamedTuple):
    name: str
    saved: int  # how much of the `total` needed no work
    total: int


class Cards:
    """Makes the card of a row that the survey kept: what it asked, and what it was answered."""

    def __init__(self, survey: Survey, asked: dict[RowId, Asked]) -> None:
        self._rows = survey.kept_rows
        self._asked = asked
        self._tasks = survey.footer.tasks if survey.footer else ()
        self._columns = survey.footer.rows if survey.footer else WHOLE_ROWS

    def of_row(self, row_id: RowId) -> dict[str, Any]:
        row = self._rows[row_id]
        asked = self._asked.get(row_id, Asked(prompts=[[]] * len(self._tasks)))
        answers = [
            {"task": task.task, "prompt": prompt, **_answer(task, row)}
            for task, prompt in zip(self._tasks, asked.prompts, strict=True)
        ]
        return {
            "name": self._columns.name_of(row),
            "file": row.get("path"),
            "thumbnails": asked.thumbnails,
            "answers": answers,
            "label": None,
        }

    def of_mistakes(self, task: str, score: dict[str, Any]) -> list[dict[str, Any]]:
        """Each has that task's answer alone, and the label."""
        cards = []
        for mistake in _shown_mistakes(score):
            if id_of(mistake) in self._rows:
                card = self.of_row(id_of(mistake))
                card["answers"] = [answer for answer in card["answers"] if answer["task"] == task]
                card["label"] = mistake["label"]
                cards.append(card)
        return cards


def write_page(output: Location, target: Path | None = None, source: str | None = None) -> Path:
    """`source` is where the job's input is now, if not where it was."""
    return save_page(_render(output, source), target, output, "report.html")


def save_page(page: str, target: Path | None, output: Location, name: str) -> Path:
    """Without a `target`, under `name` with the output."""
    if target is None:
        folder = Path() if is_url(output) else Path(output) / OWN
        target = folder / name
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise JobError(
            f"Can't write {target}: {error.strerror}. Choose a file with --to."
        ) from None
    return target


def _render(output: Location, source: str | None) -> str:
    folder = OutputFiles(output)
    report = read_report(folder)
    scores = scores_by_task(report)
    survey = Survey(folder, _mistaken_rows(scores))
    asked, note = read_input(report, survey.footer, survey.kept_rows, output, source)
    cards = Cards(survey, asked)
    causes = sorted(survey.causes.values(), key=lambda cause: -cause.count)
    return template("page.html").render(
        report=report,
        state=state_of(report),
        models=model_names(report),
        cascades=cascade_lines(report),
        backend=backend_name(report),
        output=folder.shown,
        survey=survey,
        shards=_shards_to_show(report),
        note=note,
        saved=_work_saved(report),
        stages=_stages(report["seconds"]),
        accuracy=[_accuracy(task, score, cards) for task, score in scores.items()],
        answers=_charts(survey.answers),
        lengths=_charts(survey.lengths),
        causes=causes[:CAUSES_SHOWN],
        cards=[cards.of_row(id_of(row)) for row in survey.first_rows],
    )


def _shards_to_show(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that have not finished come first."""
    shards = sorted(report.get("shards", []), key=lambda shard: shard["state"] == "finished")
    return shards[:SHARDS_SHOWN]


def _shown_mistakes(score: dict[str, Any]) -> list[dict[str, Any]]:
    return list(score["mistakes"][:MISTAKES_SHOWN])


def _mistaken_rows(scores: dict[str, dict[str, Any]]) -> set[RowId]:
    return {id_of(mistake) for score in scores.values() for mistake in _shown_mistakes(score)}


def _accuracy(task: str, score: dict[str, Any], cards: Cards) -> dict[str, Any]:
    return score | {
        "task": task,
        "matrix": matrix_of(score.get("confusion_matrix", {})),
        "cards": cards.of_mistakes(task, score),
    }


def _charts(columns: dict[str, Distribution]) -> dict[str, list[Bar]]:
    return {name: bars_of(values) for name, values in columns.items() if values.total}


def read_input(
    report: dict[str, Any],
    footer: Footer | None,
    rows: dict[RowId, dict[str, Any]],
    output: Location,
    source: str | None,
) -> tuple[dict[RowId, Asked], str | None]:
    """The rows' prompts and thumbnails, and a note on those that could not be had."""
    if not (footer and rows):
        return {}, None
    try:
        if not source and report["job"]["input"].startswith("<"):
            raise JobError("The input was an object in Python.")
        job = Job.model_validate(report["job"] | {"output": output})
        if source:
            job = load_job(job, {"input": source})
        asked = Gallery(job, report.get("columns"), footer).read(rows)
        if len(asked) == len(rows):
            return asked, None
        cause = "Some rows of the input have changed since the run, or their media has gone."
    except ValueError as error:
        asked = {}
        cause = cause_of(error)
    note = f"Prompts and thumbnails are missing. {cause} --input says where the input is now."
    logger.warning("%s", note)
    return asked, note


def _answer(task: AnswerColumns, row: dict[str, Any]) -> dict[str, Any]:
    value = row[task.value]
    if row[task.outcome("finish_reason")] == "skipped":
        value = "(skipped)"
    elif task.form == "embedding":
        value = f"an embedding of {len(value or ())} numbers"
    elif task.form == "typed":
        value = json.dumps(value, ensure_ascii=False)
    scores: dict[str, float] = {}
    if task.scores:
        scores = row[f"{task.value}_scores"] or {}
    return {
        "text": value,
        "segments": row[f"{task.value}_segments"] if task.timestamps else None,
        "language": row[f"{task.value}_language"] if task.timestamps else None,
        "probability": scores.get(value),
        "is_cut": row[task.outcome("finish_reason")] == "length",
    }


def _work_saved(report: dict[str, Any]) -> list[Saving]:
    items = report["media_items"]
    tokens = report["prompt_tokens"]
    savings = [
        Saving("Rows answered by earlier runs", report["rows_reused"], report["rows"]),
        Saving("Media not encoded", max(0, items - report["media_encoded"]), items),
        Saving("Prompt tokens not computed", max(0, tokens - report["prefill_tokens"]), tokens),
    ]
    for task, count in report.get("skipped", {}).items():
        if count:
            savings.append(Saving(f"Rows that skip {task}", count, report["rows"]))
    if "cascade" in report:
        cheap, full = report["cascade"]["cheap"], report["cascade"]["full"]
        savings.append(Saving("Answered by the cheap stage", cheap, cheap + full))
    return [saving for saving in savings if saving.total]


def _stages(seconds: dict[str, float]) -> list[Bar]:
    total = seconds["total"] or 1
    bars = []
    for stage, spent in seconds.items():
        if stage not in ("total", "first_commit"):
            bars.append(Bar(stage, spent, min(1, spent / total)))
    return bars


def _clipped(value: object, length: int = 600) -> str:
    """A prompt's question is often at its end, so the middle goes."""
    text = without_secrets(str(value))
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]} […] {text[-half:]}"


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(
            lambda file: files(__package__).joinpath(file).read_text("utf-8")
        ),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "duration": duration,
        "clock": clock,
        "clipped": _clipped,
    }
    return environment.get_template(name)
