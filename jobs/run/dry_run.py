"""`mmbatch plan`: what a run would do. It loads no weights, and changes no output or embedding."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from mmbatch.jobs.cluster.threads import keep_threads_within_quota
from mmbatch.jobs.output.earlier_answers import fingerprint_to_go_on_with, load_answers
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.feeding.delivery import Delivery
from mmbatch.jobs.run.feeding.store_fit import fit_of, size_advice
from mmbatch.jobs.run.ingest import Ingestion, collecting_rarely
from mmbatch.jobs.run.preflight import CheckedJob, check_job, make_setup
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import estimate_seconds
from mmbatch.jobs.run.scanning.assembly import open_scanning
from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.run.scanning.sampling import Counts, is_huge, take_sample
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError, RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.sniff import CELL_MODALITIES
from mmbatch.pipeline.plain.forecast import PlainForecast
from mmbatch.pipeline.protocol import Mode, Setup, refusal_to_load
from mmbatch.pipeline.request import Answer, Request
from mmbatch.pipeline.scratch import scratch_errors_explained
from mmbatch.pipeline.stages.forecast import Forecast, Measured
from mmbatch.pipeline.stages.ordering import RequestQueue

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
        self._setup = make_setup(checked.job, checked.checkpoint, Mode.ANSWER)
        self._resources = resources
        self._forecast = resources.enter_context(closing(_start_forecast(self._setup)))
        ledger = Ledger(len(checked.answer_columns), RowColumns.of(checked.job.each))
        self._ledger = resources.enter_context(closing(ledger))
        self._queue = resources.enter_context(closing(RequestQueue()))
        self._stats = resources.enter_context(closing(RunStats(checked.started)))
        self._progress = resources.enter_context(closing(ProgressDisplay(checked.job.progress)))
        self._answers_by_cap: Counter[int] = Counter()  # by their `max_tokens`
        self._backend_reason: str | None = None

        job = self._job
        settings = job.answer_settings(self._setup.fingerprint)
        folder = OutputFiles(job.output, job.own_shard) if job.output else None
        if folder and not job.overwrite:
            former = checked.checkpoint.former_fingerprint
            fingerprint = fingerprint_to_go_on_with(folder, self._setup.fingerprint, former)
            settings = job.answer_settings(fingerprint)
            load_answers(folder, self._ledger, settings)
        scanning = open_scanning(checked, settings, self._ledger, folder, resources, own_names=[])
        self._scanning = scanning
        self._ingestion = Ingestion(scanning, self._ledger, self._queue, self._stats)
        self._delivery = Delivery(self._queue, scanning)

    def run(self) -> dict[str, Any]:
        if is_huge(self._checked):
            self._settle_once(self._checked.possible_modalities)
            sample = take_sample(self._scanning, self._job.limit)
            plan = self._plan(sample.estimate(self._measure_cuts))
            plan["rows_sampled"] = self._stats.counts["rows"]
        else:
            plan = self._plan(self._measure_cuts(self._scanning.cutter.cuts(self._job.limit)))
        return plan | {"backend": self._setup.backend, "backend_reason": self._backend_reason}

    def _measure_cuts(self, cuts: Iterable[Cut]) -> Counts:
        """Returns the counts of all rows so far."""
        with collecting_rarely():
            for split in self._scanning.scan.splits(cuts, when_full=self._make_room):
                self._ingestion.add_split(split)
                self._progress.note(f"scanned {self._stats.input_rows:,} rows")
        self._settle_once(self._ingestion.modalities)
        self._measure_queue()
        counts: Counts = Counter({"input_rows": self._stats.input_rows})
        for part in (self._stats.counts, self._forecast.counts, self._answers_by_cap):
            counts.update(part)
        return counts

    def _make_room(self) -> None:
        self._settle_once(self._checked.possible_modalities)
        self._measure_queue()

    def _settle_once(self, modalities: set[str]) -> None:
        if self._backend_reason is None:
            self._backend_reason = self._settle_backend(tuple(sorted(modalities)))

    def _measure_queue(self) -> None:
        while requests := self._queue.next_parcel(PARCEL_ITEMS):
            content_of = partial(self._content, requests)
            all_measured = self._forecast.measure(requests, content_of)
            answers = {one.request.hash: self._answer_for(one) for one in all_measured}
            self._ingestion.add_answers(answers)
            self._progress.note(f"measured {self._stats.rows_done:,} rows")

    def _content(self, requests: list[Request], digest: Digest) -> Content:
        """Empty if it can't be read, which fails its rows."""
        content = self._delivery.read(requests, [digest]).get(digest, b"")
        return b"" if isinstance(content, RowError) else content

    def _settle_backend(self, modalities: tuple[str, ...]) -> str:
        """Goes over to transformers where a run would. Returns the reason for the back end."""
        checkpoint = self._checked.checkpoint
        if self._job.backend == "transformers":
            return "the job asks for it"
        if not self._setup.generic:
            return checkpoint.engine_obstacle() or f"{checkpoint.family.name} has its own family"
        from mmbatch.pipeline.plain.fitness import generic_outlook

        setup = replace(self._setup, modalities=modalities)
        outlook = generic_outlook(setup, self._forecast.placement)
        if outlook.obstacle:
            self._setup = setup.fallen_back(outlook.obstacle)
            self._forecast.close()
            self._forecast = self._resources.enter_context(closing(_start_forecast(self._setup)))
            return outlook.obstacle
        if outlook.is_certain:
            return "the generic family has passed its check on this checkpoint"
        return "the generic family, if it passes its check in the first run; else transformers"

    def _answer_for(self, measured: Measured) -> Answer:
        request, outcome, passes = measured
        if isinstance(outcome, Answer):
            return outcome
        task = self._setup.answering[request.task]
        cap = task.max_tokens if task.generates else 0
        self._answers_by_cap[cap] += passes
        return Answer("", "stop", len(outcome.token_ids) * passes, 0)

    def _plan(self, counts: Counts) -> dict[str, Any]:
        answers_by_cap = {cap: counts[cap] for cap in self._answers_by_cap}
        seconds = estimate_seconds(
            self._setup, counts["encoder_units"], counts["prefill_tokens"], answers_by_cap
        )
        fit = fit_of(counts["store_bytes"], self._job.store_size)
        advice = self._advice(counts["repeated_media_tokens"], counts["prefill_tokens"])
        advice += self._costly_items()
        if fit["store_too_small"] and not self._setup.remote:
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
            "device": self._forecast.placement.device.type,
            "precision": self._forecast.placement.precision,
        }
        if self._job.tasks:
            plan["first_prompts"] = first_prompts
        return plan

    def _first_prompts(self) -> dict[str, str]:
        """Of each task's first row that can be answered."""
        limit = ROWS_TRIED if self._job.limit is None else min(ROWS_TRIED, self._job.limit)
        prompts = {}
        with closing(self._checked.scanner({})) as scanner:
            for row in scanner.scan_rows(self._checked.rows.batches(scanner.column_names, limit)):
                for name, scanned in zip(self._job.all_tasks, row, strict=True):
                    if name in prompts or scanned.failure:
                        continue
                    text = self._forecast.prompt_text(scanned.request, scanned.content)
                    if text is not None:
                        prompts[name] = text
                if len(prompts) == len(self._job.all_tasks):
                    break
        return prompts

    def _costly_items(self) -> list[str]:
        cures = {"image": "`image.max_pixels`", "video": "`video.max_pixels` or `video.max_frames`"}
        advice = []
        for modality, costly in COSTLY_TOKENS.items():
            tokens = self._forecast.most_item_tokens[modality]
            if tokens > costly:
                advice.append(
                    f"The costliest {modality} takes {tokens:,} tokens. If the answers need less "
                    f"detail, a lower {cures[modality]} saves time and memory."
                )
        return advice

    def _advice(self, repeated: int, prefill: int) -> list[str]:
        if self._setup.backend != "engine":  # only the engine shares prefixes
            return []
        if repeated <= WORTH_ADVICE * prefill or not self._job.engine.prefix_cache:
            return []
        before_media: dict[str, None] = {}
        for task in self._job.all_tasks.values():
            for name in task.template_columns:
                if self._checked.columns.kinds[name] in CELL_MODALITIES:
                    break
                before_media[f"{{{name}}}"] = None
        what = " and ".join(before_media) or "the text that differs between prompts"
        return [
            f"Text that varies comes before shared media, so about {repeated:,} media tokens "
            f"({min(1, repeated / prefill):.0%} of the work on prompts) are computed again. Put "
            f"the media first, and {what} after it. That may change the answers, so mmbatch leaves "
            "it to you."
        ]


def _start_forecast(setup: Setup) -> Forecast:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return PlainForecast(setup) if setup.backend == "transformers" else Forecast(setup)
    except Exception as error:
        raise JobError(refusal_to_load(error)) from error
