"""`mmbatch plan`: what a run would do. It loads no weights, and changes no output or embedding."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from mmbatch.jobs.cluster.threads import keep_threads_within_quota
from mmbatch.jobs.output.earlier_answers import load_answers
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.feeding.delivery import Delivery
from mmbatch.jobs.run.feeding.store_fit import fit_of, size_advice
from mmbatch.jobs.run.ingest import Ingestion, collecting_rarely
from mmbatch.jobs.run.job_models import modalities_of
from mmbatch.jobs.run.planned_model import PlannedModel
from mmbatch.jobs.run.preflight import CheckedJob, check_job
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import estimate_seconds
from mmbatch.jobs.run.scanning.assembly import open_scanning
from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.run.scanning.sampling import Counts, is_huge, take_sample
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.run.steps.flow import Flow
from mmbatch.jobs.spec.job import UNNAMED_TASK, Job
from mmbatch.jobs.spec.steps import in_order
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.sniff import CELL_MODALITIES
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.request import Request
from mmbatch.pipeline.scratch import scratch_errors_explained

PLAN_VERSION = 1
PARCEL_ITEMS = 64
ROWS_TRIED = 8  # for the first prompt
WORTH_ADVICE = 0.05  # of the tokens to compute
COSTLY_TOKENS = {"image": 2_000, "video": 8_000}  # of one item


def plan_job(job: Job) -> dict[str, Any]:
    keep_threads_within_quota()
    with scratch_errors_explained(), ExitStack() as resources:
        return _DryRun(check_job(job, job.output), resources).run()


class _DryRun:
    def __init__(self, checked: CheckedJob, resources: ExitStack) -> None:
        """What it opens is closed with `resources`."""
        self._checked = checked
        self._job = checked.job
        self._models = [
            PlannedModel(model, setup, resources)
            for model, setup in zip(checked.models.used, checked.setups(Mode.ANSWER), strict=True)
        ]
        ledger = Ledger(len(checked.answer_columns), RowColumns.of(checked.job.each))
        self._ledger = resources.enter_context(closing(ledger))
        self._stats = resources.enter_context(closing(RunStats(checked.started)))
        self._progress = resources.enter_context(closing(ProgressDisplay(checked.job.progress)))

        job = self._job
        folder = OutputFiles(job.output, job.own_shard) if job.output else None
        settings = checked.answer_settings(folder)
        if folder and not job.overwrite:
            load_answers(folder, self._ledger, settings, job.redone_tasks)
        scanning = open_scanning(
            checked, settings, self._ledger, folder, resources, own_names=[], gets_answers=False
        )
        self._scanning = scanning
        self._flow = Flow(checked, scanning, self._ledger, self._stats, resources)
        self._ingestion = Ingestion(scanning, self._ledger, self._flow, self._stats)

    def run(self) -> dict[str, Any]:
        if is_huge(self._checked):
            self._settle(None)
            sample = take_sample(self._scanning, self._job.limit)
            plan = self._plan(sample.estimate(self._measure_cuts))
            plan["rows_sampled"] = self._stats.counts["rows"]
        else:
            plan = self._plan(self._measure_cuts(self._scanning.cutter.cuts(self._job.limit)))
        first = self._models[0]
        return plan | {"backend": first.setup.backend, "backend_reason": first.backend_reason}

    def _measure_cuts(self, cuts: Iterable[Cut]) -> Counts:
        """Returns the counts of all rows so far."""
        with collecting_rarely():
            for split in self._scanning.scan.splits(cuts, when_full=self._make_room):
                self._ingestion.add_split(split)
                self._progress.note(f"scanned {self._stats.input_rows:,} rows")
        self._settle(self._ingestion.modalities)
        self._measure_queues()
        counts: Counts = Counter({"input_rows": self._stats.input_rows})
        counts.update(self._stats.counts)
        for model in self._models:
            counts.update(model.forecast.counts)
            counts.update(model.answers_by_cap)
        return counts

    def _make_room(self) -> None:
        self._settle(None)
        self._measure_queues()

    def _settle(self, seen: set[str] | None) -> None:
        """`seen` are the modalities of all requests, if they are known."""
        for model in self._models:
            possible = modalities_of(model.model, self._checked.columns)
            model.settle_once(possible if seen is None else possible & seen)

    def _measure_queues(self) -> None:
        queues = self._flow.queues
        for number, model in enumerate(self._models):
            queues.turn = number
            delivery = Delivery(queues.current, self._scanning)
            while requests := queues.current.next_parcel(PARCEL_ITEMS):
                self._flow.add_answers(
                    model.measure(requests, partial(_content, delivery, requests))
                )
                self._progress.note(f"measured {self._stats.rows_done:,} rows")

    def _plan(self, counts: Counts) -> dict[str, Any]:
        first = self._models[0]
        answers_by_cap = {cap: counts[cap] for one in self._models for cap in one.answers_by_cap}
        has_steps = len(self._models) > 1 or any(step.needs for step in self._checked.steps)
        seconds = None
        if not has_steps:
            seconds = estimate_seconds(
                first.setup, counts["encoder_units"], counts["prefill_tokens"], answers_by_cap
            )
        fit = fit_of(counts["store_bytes"], self._job.store_size)
        advice = self._advice(counts["repeated_media_tokens"], counts["prefill_tokens"])
        advice += self._costly_items()
        if fit["store_too_small"] and not first.setup.remote:
            advice.append(size_advice(fit["store_size_needed"]))
        first_prompts = self._first_prompts()
        plan = {
            "format": PLAN_VERSION,
            "rows": counts["rows"],
            "rows_reused": counts["rows_reused"],
            "rows_to_answer": counts["rows_answered"],
            "rows_failed": counts["rows_failed"],
            "rows_sampled": None,
            "columns": self._checked.columns.kinds,
            "media_items": counts["media_items"],
            "media_unique": counts["media_unique"],
            "store_hits": counts["store_hits"],
            "media_to_encode": counts["media_to_encode"],
            "prompt_tokens": counts["prompt_tokens"],
            "prefill_tokens": counts["prefill_tokens"],
            "most_output_tokens": sum(cap * count for cap, count in answers_by_cap.items()),
            "errors": self._stats.errors,
            "estimated_seconds": None if seconds is None else round(seconds, 1),
            "advice": advice,
            **fit,
            "first_prompt": next(iter(first_prompts.values()), None),
            "device": first.forecast.placement.device.type,
            "precision": first.forecast.placement.precision,
        }
        if self._job.tasks:
            plan["first_prompts"] = first_prompts
        if has_steps or any(step.on_cells for step in self._checked.steps):
            plan["steps"] = _steps_of(self._checked)
        return plan

    def _first_prompts(self) -> dict[str, str]:
        """Of each task's first row that can be answered."""
        limit = ROWS_TRIED if self._job.limit is None else min(ROWS_TRIED, self._job.limit)
        prompts = {}
        with closing(self._checked.scanner({})) as scanner:
            for row in scanner.scan_rows(self._checked.rows.batches(scanner.column_names, limit)):
                tasks = zip(self._job.all_tasks, self._checked.models.of_task, row, strict=True)
                for name, model, scanned in tasks:
                    if name in prompts or scanned.failure:
                        continue
                    forecast = self._models[model].forecast
                    text = forecast.prompt_text(scanned.request, scanned.content)
                    if text is not None:
                        prompts[name] = text
                if len(prompts) == len(self._job.all_tasks):
                    break
        return prompts

    def _costly_items(self) -> list[str]:
        cures = {"image": "`image.max_pixels`", "video": "`video.max_pixels` or `video.max_frames`"}
        advice = []
        for modality, costly in COSTLY_TOKENS.items():
            tokens = max(model.forecast.most_item_tokens[modality] for model in self._models)
            if tokens > costly:
                advice.append(
                    f"The costliest {modality} takes {tokens:,} tokens. If the answers need less "
                    f"detail, a lower {cures[modality]} saves time and memory."
                )
        return advice

    def _advice(self, repeated: int, prefill: int) -> list[str]:
        if self._models[0].setup.backend != "engine":  # only the engine shares prefixes
            return []
        if repeated <= WORTH_ADVICE * prefill or not self._job.engine.prefix_cache:
            return []
        before_media: dict[str, None] = {}
        for task in self._job.all_tasks.values():
            for name in task.template_columns:
                if self._checked.columns.kinds.get(name) in CELL_MODALITIES:
                    break
                before_media[f"{{{name}}}"] = None
        what = " and ".join(before_media) or "the text that differs between prompts"
        return [
            f"Text that varies comes before shared media, so about {repeated:,} media tokens "
            f"({min(1, repeated / prefill):.0%} of the work on prompts) are computed again. Put "
            f"the media first, and {what} after it. That may change the answers, so mmbatch leaves "
            "it to you."
        ]


def _content(delivery: Delivery, requests: list[Request], digest: Digest) -> Content:
    """Empty if it can't be read, which fails its rows."""
    content = delivery.read(requests, [digest]).get(digest, b"")
    return b"" if isinstance(content, RowError) else content


def _steps_of(checked: CheckedJob) -> list[dict[str, Any]]:
    """In an order in which each comes after those that it needs."""
    tasks = list(checked.job.all_tasks.items())
    models = checked.models
    steps = []
    for number in in_order(checked.steps):
        name, task = tasks[number]
        cheap = models.of_cheap_stage.get(number)
        steps.append(
            {
                "task": name or UNNAMED_TASK,
                "model": models.used[models.of_task[number]].job.model,
                "after": list(checked.steps[number].needs.values()),
                "when": task.model_dump(mode="json")["when"],
                "cascade": None if cheap is None else models.used[cheap].job.model,
            }
        )
    return steps
