"""Puts the page together. Jinja escapes every value, and the page allows no script at all."""

import json
import logging
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.folder import OWN, OutputFiles
from mmbatch.jobs.report.charts import Bar, bars_of, matrix_of
from mmbatch.jobs.report.gallery import Asked, Gallery
from mmbatch.jobs.report.summary import duration, scores_by_task
from mmbatch.jobs.report.survey import Survey
from mmbatch.jobs.run.stats import REPORT_VERSION
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job
from mmbatch.jobs.spec.locations import Location, is_url, without_secrets
from mmbatch.models.errors import JobError, cause_of

MISTAKES_SHOWN = 12
CAUSES_SHOWN = 20
logger = logging.getLogger("mmbatch")


def write_page(output: Location, target: Path | None = None, source: str | None = None) -> Path:
    """`source` is where the job's input is now, if not where it was."""
    folder = OutputFiles(output)
    report = _read_report(folder)
    scores = scores_by_task(report)
    mistakes = {name: score["mistakes"][:MISTAKES_SHOWN] for name, score in scores.items()}
    survey = Survey(folder, {one["row_index"] for some in mistakes.values() for one in some})
    shown = survey.wanted_rows | {row["row_index"]: row for row in survey.first_rows}
    asked, note = _read_input(report, survey, shown, output, source)
    tasks = survey.footer.tasks if survey.footer else ()

    def card(index: int, only: str | None = None, label: str | None = None) -> dict[str, Any]:
        row, own = shown[index], asked.get(index, Asked(prompts=[[]] * len(tasks)))
        answers = [
            {"task": task.task, "prompt": prompt, **_answer(task, row)}
            for task, prompt in zip(tasks, own.prompts, strict=True)
            if only in (None, task.task)
        ]
        return {"index": index, "thumbnails": own.thumbnails, "answers": answers, "label": label}

    accuracy = [
        score
        | {
            "task": name,
            "matrix": matrix_of(score.get("confusion_matrix", {})),
            "cards": [
                card(one["row_index"], name, one["label"])
                for one in mistakes[name]
                if one["row_index"] in shown
            ],
        }
        for name, score in scores.items()
    ]
    page = _template().render(
        report=report,
        output=folder.shown,
        survey=survey,
        note=note,
        saved=_work_saved(report),
        stages=_stages(report["seconds"]),
        accuracy=accuracy,
        answers={name: bars_of(one) for name, one in survey.answers.items() if one.total},
        lengths={name: bars_of(one) for name, one in survey.lengths.items() if one.total},
        causes=sorted(survey.causes.values(), key=lambda cause: -cause.count)[:CAUSES_SHOWN],
        cards=[card(row["row_index"]) for row in survey.first_rows],
    )
    target = target or (Path() if is_url(output) else Path(output) / OWN) / "report.html"
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise JobError(
            f"Can't write {target}: {error.strerror}. Choose a file with --to."
        ) from None
    return target


def _read_report(folder: OutputFiles) -> dict[str, Any]:
    try:
        with folder.open(f"{OWN}/report.json") as stream:
            report = dict(json.load(stream))
        version = int(report["format"])
    except Exception as error:  # each filesystem has errors of its own
        raise JobError(
            f"{folder.shown} has no {OWN}/report.json that can be read. Give the output of a run "
            f"that has ended. {without_secrets(cause_of(error))}"
        ) from error
    if version > REPORT_VERSION:
        raise JobError(f"A newer mmbatch wrote {folder.shown} (format {version}). Upgrade.")
    return report


def _read_input(
    report: dict[str, Any],
    survey: Survey,
    shown: dict[int, dict[str, Any]],
    output: Location,
    source: str | None,
) -> tuple[dict[int, Asked], str | None]:
    """The rows' prompts and thumbnails, and a note on those that could not be had."""
    if not (survey.footer and shown):
        return {}, None
    try:
        if not source and report["job"]["input"].startswith("<"):
            raise JobError("The input was an object in Python.")
        job = Job.model_validate(report["job"] | {"output": output})
        job = load_job(job, {"input": source}) if source else job
        asked = Gallery(job, report.get("columns"), survey.footer).read(shown)
        if len(asked) == len(shown):
            return asked, None
        cause = "Some rows of the input have changed since the run, or their media has gone."
    except ValueError as error:
        asked, cause = {}, cause_of(error)
    note = f"Prompts and thumbnails are missing. {cause} --input says where the input is now."
    logger.warning("%s", note)
    return asked, note


def _answer(task: AnswerColumns, row: dict[str, Any]) -> dict[str, Any]:
    value = row[task.value]
    if task.form == "embedding":
        value = f"an embedding of {len(value or ())} numbers"
    elif task.form == "typed":
        value = json.dumps(value, ensure_ascii=False)
    scores = (task.scores and row[f"{task.value}_scores"]) or {}
    return {
        "text": value,
        "probability": scores.get(value),
        "is_cut": row[task.outcome("finish_reason")] == "length",
    }


def _work_saved(report: dict[str, Any]) -> list[tuple[str, int, int]]:
    """What there was, and how much of it needed no work."""
    rows, items, tokens = report["rows"], report["media_items"], report["prompt_tokens"]
    saved = [
        ("Rows answered by earlier runs", report["rows_reused"], rows),
        ("Media not encoded", max(0, items - report["media_encoded"]), items),
        ("Prompt tokens not computed", max(0, tokens - report["prefill_tokens"]), tokens),
    ]
    return [one for one in saved if one[2]]


def _stages(seconds: dict[str, float]) -> list[Bar]:
    total = seconds["total"] or 1
    return [Bar(name, one, min(1, one / total)) for name, one in seconds.items() if name != "total"]


def _clipped(text: object, length: int = 600) -> str:
    """A prompt's question is often at its end, so the middle goes."""
    text, half = without_secrets(str(text)), length // 2
    return text if len(text) <= length else f"{text[:half]} […] {text[-half:]}"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "duration": duration,
        "clipped": _clipped,
    }
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
