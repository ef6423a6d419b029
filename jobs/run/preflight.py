"""What every command does first: open the input, find the model, and refuse a job that is wrong.

This is also where a `Job` is taken apart into the settings that each part needs.
"""

import json
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.earlier_answers import fingerprint_to_go_on_with
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.parts import own_columns
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.backend_choice import choose_backend, uses_generic_family
from mmbatch.jobs.run.each_check import check_library, make_excerpter
from mmbatch.jobs.run.job_models import (
    JobModels,
    check_model,
    columns_for_models,
    find_models,
    modalities_of,
)
from mmbatch.jobs.scan.columns import (
    Columns,
    resolve_columns,
    unused_media,
    with_named_pdfs,
)
from mmbatch.jobs.scan.examples import example_turns
from mmbatch.jobs.scan.excerpts import Excerpter
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.scanner import Scanner
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.sources.rows import Rows
from mmbatch.jobs.spec.job import INLINE, Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.jobs.spec.model_keys import ModelKeys
from mmbatch.jobs.spec.served import check_served
from mmbatch.jobs.spec.steps import Step, find_steps
from mmbatch.jobs.spec.task import Task
from mmbatch.models.checkpoint import Checkpoint, family_of
from mmbatch.models.errors import JobError, suggest
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.protocol import BackendName, Mode, Remote, Server, Setup
from mmbatch.pipeline.server.schemas import validator_of

logger = logging.getLogger("mmbatch")


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    rows: Rows
    columns: Columns
    models: JobModels
    steps: tuple[Step, ...]  # for each task
    answer_columns: tuple[AnswerColumns, ...]  # the same
    started: float
    excerpter: Excerpter | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        """Of the job's own model."""
        return self.models.own.checkpoint

    @property
    def row_count(self) -> int | None:
        """Within `limit`, if it is known without reading the rows."""
        if self.rows.count is None or self.job.limit is None:
            return self.rows.count
        return min(self.rows.count, self.job.limit)

    def answer_settings(
        self, folder: OutputFiles | None, *, pooled: bool = False
    ) -> dict[str, Any]:
        """They hold the fingerprint that the answers in `folder` go on with."""
        fingerprint = self.checkpoint.fingerprint()
        if folder and not self.job.overwrite:
            former = self.checkpoint.former_fingerprint
            fingerprint = fingerprint_to_go_on_with(folder, fingerprint, former)
        return self.models.answer_settings(fingerprint, pooled=pooled)

    def setups(self, mode: Mode, run_id: str = "") -> list[Setup]:
        """One for each model."""
        setups = []
        for number, model in enumerate(self.models.used):
            setup = make_setup(model.job, model.checkpoint, mode, run_id)
            # Tasks keep their numbers, but a model must not be asked to serve another's settings.
            answering = tuple(
                setup.answering[task if task in model.tasks else model.tasks[0]]
                for task in range(len(setup.answering))
            )
            setups.append(replace(setup, answering=answering, model_number=number))
        return setups

    def scan_settings(self, answer_settings: dict[str, Any]) -> ScanSettings:
        settings = _scan_settings(
            self.job, self.rows, self.columns, self.excerpter, answer_settings, self.steps
        )
        families = self.models.families
        return replace(
            settings,
            families=tuple(families) if len(set(families)) > 1 else (),
            embeds_text=settings.pooled and families[0].embeds,
        )

    def scanner(self, answer_settings: dict[str, Any]) -> Scanner:
        return Scanner(self.scan_settings(answer_settings), answer_settings)


def check_job(job: Job, excluded: Outputs, mode: Mode = Mode.ANSWER) -> CheckedJob:
    """`excluded` is a folder that is no part of the input."""
    started = time.perf_counter()
    if mode is not Mode.ANSWER:
        job = _for_encoding(job, mode)
    _answer_columns(job, [job.with_model_of(task) for task in job.all_tasks.values()])
    if job.used_server:
        check_served(job)
    check_library(job.each)
    rows = _open_rows(job, excluded)
    job = _with_default_prompt(job, rows)
    columns, steps = _columns_and_steps(job, rows)
    models = find_models(job)
    families = models.families
    if job.each or any("image" in family.modalities for family in families):
        columns = with_named_pdfs(rows, columns, job.each)
    columns = columns_for_models(columns, models)
    for model in models.used:
        is_another = not model.is_like(job)
        check_model(model, columns, answers=mode is Mode.ANSWER, is_another=is_another)
    if not (mode is Mode.EMBED and families[0].embeds and columns.kinds):
        _check_media_is_used(job, rows, columns)
    answer_columns = _answer_columns(job, [models.used[number].job for number in models.of_task])
    if mode is Mode.ANSWER:
        _check_languages(steps, answer_columns)
    if mode is Mode.EMBED:
        has_hash = families[0].embeds and bool(modalities_of(models.used[0], columns))
        answer_columns = (AnswerColumns(form="embedding", perceptual_hash=has_hash),)
    transcribes = any(family.transcribes for family in families)
    excerpter = make_excerpter(job, columns, transcribes=transcribes)
    checked = CheckedJob(job, rows, columns, models, steps, answer_columns, started, excerpter)
    checked.scan_settings({})  # which refuses wrong examples
    return checked


def open_input(job: Job, excluded: Outputs) -> tuple[Rows, Columns]:
    rows = _open_rows(job, excluded)
    return rows, _columns_and_steps(job, rows)[0]


def make_scanner(
    job: Job, rows: Rows, columns: Columns, answer_settings: dict[str, Any]
) -> Scanner:
    """For excerpts that are known, so it needs no model."""
    excerpter = make_excerpter(job, columns, transcribes=False)
    steps = find_steps(job.all_tasks, rows.schema)
    settings = _scan_settings(job, rows, columns, excerpter, answer_settings, steps)
    return Scanner(replace(settings, embeds_text=True), answer_settings)


def _for_encoding(job: Job, mode: Mode) -> Job:
    """No row is asked, so there is no cascade. Vectors are all of the job's own model."""
    cleared: dict[str, Any] = {"cascade": None}
    if mode is Mode.EMBED:
        cleared |= dict.fromkeys(ModelKeys.model_fields)
    tasks = {name: task.model_copy(update=cleared) for name, task in job.tasks.items()}
    return job.model_copy(update={"tasks": tasks, "cascade": None})


def _with_default_prompt(job: Job, rows: Rows) -> Job:
    """A model that reads no prompt needs none for a folder of photos."""
    has_prompt = job.prompt or job.messages or job.tasks or job.messages_column in rows.schema.names
    if has_prompt:
        return job
    if "image" in rows.schema.names and not job.used_server:
        with suppress(JobError):
            if family_of(job.model, job.revision).embeds:
                return job.model_copy(update={"prompt": "{image}"})
    raise JobError("The job has no `prompt`. Set it in the job file, or pass --prompt.")


def _open_rows(job: Job, excluded: Outputs) -> Rows:
    """A source may choose its form by the columns that a job names, and a task's is none."""
    named = [name for names in job.named_columns().values() for name in names]
    tested = [name for task in job.all_tasks.values() for name in task.when]
    named += [*tested, *(name.partition(".")[0] for name in tested)]
    wanted = list(dict.fromkeys(named))
    unsure = {name for name in wanted if name.startswith(tuple(job.tasks))}
    unsure.update(name for name in tested if "." in name)
    sure = [name for name in wanted if name not in unsure]
    open_for = partial(open_rows, job.input, excluded, csv=job.csv, dataset=job.dataset)
    if unsure:
        with suppress(JobError):
            rows = open_for(wanted)
            if set(sure) <= set(rows.schema.names):
                return rows
    return open_for(sure)


def _columns_and_steps(job: Job, rows: Rows) -> tuple[Columns, tuple[Step, ...]]:
    steps = find_steps(job.all_tasks, rows.schema)
    _check_column_names(job, rows.schema.names, {name for step in steps for name in step.fills})
    columns = resolve_columns(rows, job.all_tasks.values(), job.media, job.keep)
    tested = tuple(cell.column for step in steps for cell in step.on_cells)
    return replace(columns, tested=tested), steps


def _scan_settings(
    job: Job,
    rows: Rows,
    columns: Columns,
    excerpter: Excerpter | None,
    answer_settings: dict[str, Any],
    steps: tuple[Step, ...],
) -> ScanSettings:
    root = job.media_root or rows.folder
    locator = Locator(root, confined=job.confine_media, or_here=not job.media_root)
    examples_root = job.examples_root or Path.cwd()
    tasks = job.all_tasks
    return ScanSettings(
        tasks,
        columns,
        locator,
        job.fetch,
        job.limits,
        job.own_shard,
        job.recheck,
        pooled="pooled" in answer_settings,
        excerpter=excerpter,
        steps=steps,
        examples=tuple(example_turns(task, columns, examples_root) for task in tasks.values()),
        is_sampled=job.sample is not None,
    )


def make_setup(job: Job, checkpoint: Checkpoint, mode: Mode, run_id: str = "") -> Setup:
    """It reads those of the model's files that have changed, for their fingerprint."""
    server = job.used_server
    backend: BackendName = "server" if server else choose_backend(job.backend, checkpoint)
    return Setup(
        run_id=run_id,
        mode=mode,
        backend=backend,
        checkpoint=checkpoint,
        fingerprint=checkpoint.fingerprint(),
        processor=job.processor,
        image=job.image,
        video=job.video,
        audio=job.audio,
        device=job.device,
        precision=job.precision,
        store=job.store,
        store_size=job.store_size,
        limits=job.limits,
        engine=job.engine,
        answering=tuple(task.answering for task in job.all_tasks.values()),
        commit_seconds=job.commit_seconds,
        remote=_remote(job, checkpoint),
        server=Server(server, job.model) if server else None,
        generic=backend == "engine" and uses_generic_family(checkpoint),
        may_fall_back=job.backend == "auto",
        dataset=job.input if isinstance(job.input, str) else "",
    )


def _remote(job: Job, checkpoint: Checkpoint) -> Remote | None:
    if job.scheduler in (None, INLINE):
        return None
    store = job.store if "store" in job.model_fields_set else None
    remote = Remote(checkpoint.source.name, checkpoint.source.commit, store)
    adapter = checkpoint.adapter
    if adapter:
        return replace(remote, adapter=adapter.name, adapter_revision=adapter.commit)
    return remote


def _answer_columns(job: Job, task_jobs: list[Job]) -> tuple[AnswerColumns, ...]:
    """`task_jobs` has the job with each task's model keys."""
    tasks = zip(job.all_tasks.items(), task_jobs, strict=True)
    columns = tuple(_columns_of(name, task, own_job) for (name, task), own_job in tasks)
    own_columns(columns, RowColumns.of(job.each))
    return columns


def _columns_of(name: str, task: Task, job: Job) -> AnswerColumns:
    try:
        columns = AnswerColumns.of_task(name, task, timestamps=job.audio.timestamps)
        if task.schema_ and job.used_server:  # what can be enforced is for the server to say
            validator_of(task.schema_)
        elif task.schema_:
            grammar_of(task.schema_)
    except JobError as error:
        key = f"tasks.{name}.schema" if name else "schema"
        raise JobError(f"`{key}` can't be served: {str(error).rstrip('.')}.") from error
    return columns


def _check_languages(steps: tuple[Step, ...], tasks: tuple[AnswerColumns, ...]) -> None:
    for step in steps:
        for reference in step.references:
            task = tasks[reference.task]
            if reference.source == "language" and not task.timestamps:
                raise JobError(f"'{task.task}_language' needs `audio.timestamps: true`.")


def _check_column_names(job: Job, known: list[str], answers: set[str]) -> None:
    """`answers` are the names in prompts that stand for those of tasks."""
    for where, names in job.named_columns().items():
        for name in names:
            is_prompt = where == "The prompt"
            if name not in known and not (is_prompt and name in answers):
                braces = " Write {{ and }} for literal braces." if is_prompt else ""
                raise JobError(
                    f"{where} names the column '{name}', which the input lacks. "
                    f"{suggest(name, [*known, *job.tasks] if is_prompt else known)}{braces}"
                )


def _check_media_is_used(job: Job, rows: Rows, columns: Columns) -> None:
    """Refuses a job that plainly forgot its media. One that uses other columns may mean it."""
    unused = unused_media(rows, columns)
    if not unused:
        for name, task in job.tasks.items():
            if not (task.messages or job.all_tasks[name].template_columns):
                logger.warning("The task '%s' names no column, so it sees nothing of a row.", name)
        return
    column = next(iter(unused))
    cause = f"The input has {unused[column]} in the column '{column}', which no prompt uses"
    as_text = ", ".join(f"{name}: text" for name in unused)
    meant = f"If that is meant, set `media: {{{as_text}}}`."
    prompts = [task.prompt for task in job.all_tasks.values() if task.prompt]
    if not prompts:
        logger.warning("%s, so the model sees only the messages. %s", cause, meant)
        return

    # As other tools mark the place: <image>, <|image_1|> or {{ image }}.
    in_angles = rf"<\|?{unused[column]}(_pad|[_ ]?\d+)?\|?>"
    in_braces = rf"\{{\{{ *{re.escape(column)} *\}}\}}"
    tag = re.compile(f"{in_angles}|{in_braces}", re.IGNORECASE)
    tagged = [prompt for prompt in prompts if tag.search(prompt)]
    if tagged:
        better = tag.sub(lambda _: f"{{{column}}}", tagged[0], count=1)
    else:
        better = f"{{{column}}}{prompts[0]}"
    message = (
        f"{cause}, so the model would not see it. "
        f"Write the prompt as {json.dumps(better, ensure_ascii=False)}. {meant}"
    )
    if tagged or not columns.kinds:
        raise JobError(message)
    logger.warning("%s", message)
