"""Takes each request to its model's queue, and each answer to the ledger and the steps after it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.output.ledger import Intake, Ledger
from mmbatch.jobs.run.job_models import JobModel
from mmbatch.jobs.run.preflight import CheckedJob
from mmbatch.jobs.run.scanning.assembly import Scanning
from mmbatch.jobs.run.scanning.split_in_scan import SplitInScan
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.run.steps.calibration_file import CalibrationFile
from mmbatch.jobs.run.steps.cascade import CHEAP, FULL, Cascade, Stage
from mmbatch.jobs.run.steps.deferred import EMPTY_PROMPT, Deferred, DeferredSlot, filled
from mmbatch.jobs.run.steps.queues import NewRequest, Queues
from mmbatch.jobs.run.steps.summing import sum_of_cascades
from mmbatch.models.nn.files.layout import weight_files
from mmbatch.pipeline.request import SKIPPED, Answer, RequestHash

SERVED_CHEAP_COST = 0.25  # of another model's token, since a server does not tell their sizes
INT8_COST = 0.5  # of a token in floats


class Flow:
    """One thread at a time may call it."""

    def __init__(
        self,
        checked: CheckedJob,
        scanning: Scanning,
        ledger: Ledger,
        stats: RunStats,
        resources: ExitStack,
        folder: OutputFolder | None = None,
    ) -> None:
        """Without a `folder`, as in a plan, every cascade asks in full."""
        self._checked = checked
        self._models = checked.models
        self._ledger = ledger
        self._stats = stats
        self._skipped: Counter[int] = Counter()  # rows, by task
        self.queues = resources.enter_context(
            closing(Queues(len(self._models.used), scanning.splits))
        )
        deferred = Deferred(checked.steps, scanning.hasher, ledger)
        self._deferred = resources.enter_context(closing(deferred))
        self._cascades: dict[int, Cascade] = {}
        if folder and self._models.of_cheap_stage:
            file = CalibrationFile(folder, overwrite=checked.job.overwrite)
            for number, task in enumerate(checked.job.all_tasks.values()):
                if task.cascade:
                    key = scanning.hasher.settings_hash(number)
                    calibration = file.of_task(key, task.cascade.agreement)
                    cascade = Cascade(
                        self._stages(number), calibration, file.save, self.queues, ledger
                    )
                    self._cascades[number] = resources.enter_context(closing(cascade))

    @property
    def has_work(self) -> bool:
        if any(cascade.can_advance for cascade in self._cascades.values()):
            return True
        return self.queues.model_with_work() is not None

    def add_split(self, split: SplitInScan, row_keys: list[int]) -> Intake:
        """The next split of the input."""
        hashes, resolution = split.hashes, split.resolution
        requests = split.scanned.requests
        unasked = split.scanned.failures | dict.fromkeys(resolution.skipped, SKIPPED)
        for position in resolution.texts.keys() & set(resolution.lacking) - unasked.keys():
            unhashed = filled(requests[position], resolution.texts[position])
            if unhashed:
                requests[position] = unhashed
            else:
                unasked[position] = EMPTY_PROMPT
        deferred = resolution.deferred - unasked.keys()
        intake = self._ledger.add_rows(
            row_keys, hashes.requests, hashes.row_hashes, unasked, deferred
        )
        self._stats.count_finished(intake.finished)
        tasks = self._ledger.task_count
        self._skipped.update(position % tasks for position in resolution.skipped)

        self.queues.hold(split.number, 1 + len(deferred))
        repeats = set(intake.waiting).difference(intake.new)
        for model, positions in self._by_model(sorted(repeats)).items():
            self.queues.by_model[model].add_repeats([requests[at] for at in positions])
        self._ask_new(split, intake.new)
        if deferred:
            slots = self._ledger.slots_of(row_keys)
            self._deferred.add([_deferred_slot(split, at, slots[at]) for at in deferred])
            self._resolve_deferred()
        self.queues.let_go([split.number])
        return intake

    def add_answers(self, answers: Mapping[RequestHash, Answer]) -> None:
        """Of the model whose turn it is."""
        self.queues.done(answers)
        if self._cascades:
            remaining = dict(answers)
            final: dict[RequestHash, Answer] = {}
            for cascade in self._cascades.values():
                final |= cascade.take_answers(remaining)
            answers = remaining | final
        self._record(answers)

    def next_model(self) -> int | None:
        """One with work. A cascade's rows wait until no model has any, so that they are many."""
        while self.has_work and self.queues.model_with_work() is None:
            for cascade in self._cascades.values():
                if cascade.can_advance:
                    self._record(cascade.advance())
        return self.queues.model_with_work()

    def end_run(self) -> None:
        for cascade in self._cascades.values():
            cascade.end_run()

    def report(self) -> dict[str, Any]:
        """The keys on steps and cascades, for a job that has any."""
        tasks = self._checked.job.all_tasks
        report: dict[str, Any] = {}
        if any(task.when for task in tasks.values()):
            report["skipped"] = {
                name or "response": self._skipped[at] for at, name in enumerate(tasks)
            }
        if self._cascades:
            by_task = {list(tasks)[at]: cascade.report() for at, cascade in self._cascades.items()}
            report["cascade"] = sum_of_cascades(list(by_task.values()))
            if self._checked.job.tasks:
                report["cascade"]["tasks"] = by_task
            discarded = sum(cascade.discarded_tokens for cascade in self._cascades.values())
            report["prompt_tokens"] = self._stats.counts["prompt_tokens"] + discarded
        return report

    def _record(self, answers: Mapping[RequestHash, Answer]) -> None:
        self._stats.count_finished(self._ledger.add_answers(answers))
        self._resolve_deferred()

    def _by_model(self, positions: list[int]) -> dict[int, list[int]]:
        if len(self._models.used) == 1:
            return {0: positions}
        by_model = defaultdict(list)
        for position in positions:
            by_model[self._models.of_task[position % self._ledger.task_count]].append(position)
        return by_model

    def _ask_new(self, split: SplitInScan, positions: list[int]) -> None:
        def requests_at(some: list[int]) -> list[NewRequest]:
            hashes, requests = split.hashes, split.scanned.requests
            return [(hashes.requests[at], hashes.seeds.get(at, b""), requests[at]) for at in some]

        tasks = self._ledger.task_count
        for task, cascade in self._cascades.items():
            cascade.add(split.number, requests_at([at for at in positions if at % tasks == task]))
            positions = [at for at in positions if at % tasks != task]
        for model, own in self._by_model(positions).items():
            self.queues.add(model, split.number, requests_at(own))

    def _resolve_deferred(self) -> None:
        for task, intake, new, splits, skipped in self._deferred.resolve():
            self._stats.count_finished(intake.finished)
            self._stats.counts["rows_reused"] += intake.reused
            self._skipped[task] += skipped
            for split, requests in new.items():
                if task in self._cascades:
                    self._cascades[task].add(split, requests)
                else:
                    self.queues.add(
                        self._models.of_task[task], split, requests, soon=self._follows(task)
                    )
            self.queues.let_go(splits)

    def _follows(self, task: int) -> bool:
        """Whether its model has just answered one that it needs."""
        of_task = self._models.of_task
        return any(of_task[one] == of_task[task] for one in self._checked.steps[task].needs)

    def _stages(self, task: int) -> dict[int, Stage]:
        """A token is taken to cost in step with its model's size."""
        full, cheap = self._models.of_task[task], self._models.of_cheap_stage[task]
        full_model, cheap_model = self._models.used[full], self._models.used[cheap]
        if full_model.checkpoint == cheap_model.checkpoint:
            cost = 1.0
        elif self._checked.job.used_server:
            cost = SERVED_CHEAP_COST
        else:
            cost = _size_of(cheap_model) / _size_of(full_model)
        if _is_int8(cheap_model) and not _is_int8(full_model):
            cost *= INT8_COST
        return {CHEAP: Stage(cheap, cost), FULL: Stage(full, 1.0)}


def _is_int8(model: JobModel) -> bool:
    return model.job.precision in ("int8", "int8-full")


def _size_of(model: JobModel) -> int:
    return sum(file.stat().st_size for file in weight_files(model.checkpoint.folder))


def _deferred_slot(split: SplitInScan, position: int, slot: int) -> DeferredSlot:
    hashes = split.hashes
    return DeferredSlot(
        slot,
        split.number,
        hashes.requests[position],
        hashes.row_hashes[position],
        hashes.seeds.get(position, b""),
        split.scanned.requests[position],
    )
