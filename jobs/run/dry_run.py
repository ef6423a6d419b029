"""`mmbatch plan`: what a run would do. It loads no weights, and changes no output or embedding."""

from collections import Counter
from contextlib import ExitStack, closing
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.earlier_answers import load_answers
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.ingest import Intake
from mmbatch.jobs.run.preflight import CheckedJob, check_job
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import estimate_seconds
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.media.sniff import MODALITIES
from mmbatch.pipeline.protocol import Setup
from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.scratch import scratch_errors_explained
from mmbatch.pipeline.stages.forecast import Forecast
from mmbatch.pipeline.stages.ordering import RequestQueue

PLAN_VERSION = 1
SHARD_ITEMS = 64
ROWS_TRIED = 8  # for the first prompt
WORTH_ADVICE = 0.05  # of the tokens to compute


def plan_job(job: Job) -> dict[str, Any]:
    with scratch_errors_explained(), ExitStack() as resources:
        return _plan(check_job(job, job.output), resources)


def _plan(checked: CheckedJob, resources: ExitStack) -> dict[str, Any]:
    job, owned = checked.job, resources.enter_context
    setup = job.setup(checked.checkpoint, generates=True)
    settings, forecast = job.answer_settings(setup.fingerprint), owned(closing(_forecast(setup)))
    ledger, plan = owned(closing(Ledger(len(checked.tasks)))), owned(closing(RequestQueue()))
    stats, progress = owned(closing(RunStats(0))), owned(closing(ProgressDisplay(job.progress)))
    if job.output and not job.overwrite:
        load_answers(OutputFiles(job.output), ledger, settings)
    items = Intake(ledger, plan, owned(closing(KeptColumns(pa.schema([]))))).take(
        checked.rows,
        checked.scanner(settings),
        job.limit,
        stats.count_settled,
        lambda: progress.note(f"scanned {ledger.row_count:,} rows"),
    )
    counts, answers_by_cap = stats.counts, Counter[int]()
    while requests := plan.next_shard(SHARD_ITEMS):
        for request, outcome, passes in forecast.measure(requests, plan.content):
            if not isinstance(outcome, Answer):
                outcome = Answer("", "stop", len(outcome.token_ids) * passes, 0)
                task = setup.answering[request.task]
                answers_by_cap[0 if task.choices else task.max_tokens] += passes
            ledger.learn([(request.hash, outcome)])
            counts["prompt_tokens"] += outcome.prompt_tokens * ledger.uses_of(request.hash)
            for row in ledger.rows_completed_by(request.hash):
                stats.count_row(row.failure)
        progress.note(f"measured {counts['rows_answered'] + counts['rows_failed']:,} rows")
    work = forecast.counts
    seconds = estimate_seconds(setup, work["encoder_units"], work["prefill_tokens"], answers_by_cap)
    return {
        "format": PLAN_VERSION,
        "rows": ledger.row_count,
        "rows_reused": counts["rows_reused"],
        "rows_to_answer": counts["rows_answered"],
        "rows_failed": counts["rows_failed"],
        "media_items": items,
        "media_unique": plan.content_count,
        "store_hits": work["store_hits"],
        "media_to_encode": work["media_to_encode"],
        "prompt_tokens": counts["prompt_tokens"],
        "prefill_tokens": work["prefill_tokens"],
        "most_output_tokens": sum(cap * count for cap, count in answers_by_cap.items()),
        "errors": stats.errors,
        "estimated_seconds": None if seconds is None else round(seconds, 1),
        "advice": _advice(checked, work["repeated_media_tokens"], work["prefill_tokens"]),
        **_first_prompts(checked, forecast),
        "device": forecast.placement.device.type,
        "precision": forecast.placement.precision,
    }


def _forecast(setup: Setup) -> Forecast:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return Forecast(setup)
    except JobError:
        raise
    except Exception as error:  # a processor may raise anything
        raise JobError(f"The model can't be loaded. {cause_of(error)}") from error


def _first_prompts(checked: CheckedJob, forecast: Forecast) -> dict[str, Any]:
    """Of each task's first row that can be answered."""
    job, found = checked.job, dict[str, str]()
    with closing(checked.scanner({})) as scanner:
        limit = ROWS_TRIED if job.limit is None else min(ROWS_TRIED, job.limit)
        for _, rows in scanner.scan(checked.rows.batches(scanner.column_names, limit)):
            for name, one in (
                pair for row in rows for pair in zip(job.all_tasks, row, strict=True)
            ):
                if name not in found and not one.failure:
                    request, contents = one.with_content()
                    prompt = next(forecast.measure([request], contents.__getitem__, False)).outcome
                    found |= {} if isinstance(prompt, Answer) else {name: forecast.shown(prompt)}
    first = {"first_prompt": next(iter(found.values()), None)}
    return first | ({"first_prompts": found} if job.tasks else {})


def _advice(checked: CheckedJob, repeated: int, prefill: int) -> list[str]:
    if repeated <= WORTH_ADVICE * prefill or not checked.job.engine.prefix_cache:
        return []
    early: dict[str, None] = {}
    for task in checked.job.all_tasks.values():
        for name in task.template_columns:
            if checked.columns.kinds[name] in MODALITIES:
                break
            early[f"{{{name}}}"] = None
    what = " and ".join(early) or "the text that differs between prompts"
    return [
        f"Text that varies comes before shared media, so about {repeated:,} media tokens "
        f"({min(1, repeated / prefill):.0%} of the work on prompts) are computed again. Put the "
        f"media first, and {what} after it. That may change the answers, so mmbatch leaves it to "
        "you."
    ]
