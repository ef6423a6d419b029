"""What every command does first: open the input, find the model, and refuse a job that is wrong.

This is also where a `Job` is taken apart into the settings that each part needs.
"""

import json
import logging
import re
import time
from dataclasses import dataclass, replace
from typing import Any

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.parts import own_columns
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.backend_choice import choose_backend, uses_generic_family
from mmbatch.jobs.run.each_check import check_library, make_excerpter
from mmbatch.jobs.scan.columns import (
    MESSAGES,
    Columns,
    resolve_columns,
    unused_media,
    with_named_pdfs,
)
from mmbatch.jobs.scan.excerpts import Excerpter
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.scan.scanner import Scanner
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.sources.rows import Rows
from mmbatch.jobs.spec.job import INLINE, Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.jobs.spec.served import check_served
from mmbatch.jobs.spec.task import Task
from mmbatch.models.checkpoint import Checkpoint, find_checkpoint
from mmbatch.models.errors import JobError, suggest
from mmbatch.models.families import FamilyEntry
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, DOCUMENT
from mmbatch.pipeline.protocol import BackendName, Mode, Remote, Server, Setup
from mmbatch.pipeline.server.model import served_model
from mmbatch.pipeline.server.schemas import validator_of

logger = logging.getLogger("mmbatch")


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    rows: Rows
    columns: Columns
    checkpoint: Checkpoint
    answer_columns: tuple[AnswerColumns, ...]  # for each task
    started: float
    excerpter: Excerpter | None = None

    @property
    def row_count(self) -> int | None:
        """Within `limit`, if it is known without reading the rows."""
        if self.rows.count is None or self.job.limit is None:
            return self.rows.count
        return min(self.rows.count, self.job.limit)

    @property
    def possible_modalities(self) -> set[str]:
        kinds = set(self.columns.kinds.values())
        if DOCUMENT in kinds:
            kinds.add("image")
        modalities = set(self.columns.modalities) - {DOCUMENT}
        return modalities if MESSAGES in kinds else modalities & kinds

    def scan_settings(self, answer_settings: dict[str, Any]) -> ScanSettings:
        return _scan_settings(self.job, self.rows, self.columns, self.excerpter, answer_settings)

    def scanner(self, answer_settings: dict[str, Any]) -> Scanner:
        return Scanner(self.scan_settings(answer_settings), answer_settings)


def check_job(job: Job, excluded: Outputs) -> CheckedJob:
    """`excluded` is a folder that is no part of the input."""
    started = time.perf_counter()
    server = job.used_server
    if server:
        check_served(job)
    answer_columns = tuple(_answer_columns(name, task, job) for name, task in job.all_tasks.items())
    own_columns(answer_columns, RowColumns.of(job.each))
    check_library(job.each)
    rows, columns = open_input(job, excluded)
    checkpoint: Checkpoint
    if server:
        checkpoint = served_model(job.model, server)
    else:
        checkpoint = find_checkpoint(job.model, job.revision, job.adapter)
    if job.each or "image" in checkpoint.family.modalities:
        columns = with_named_pdfs(rows, columns, job.each)
    columns = _columns_for_model(columns, job, checkpoint.family)
    _check_settings_for_model(job, columns, checkpoint.family)
    _check_media_is_used(job, rows, columns)
    excerpter = make_excerpter(job, columns, transcribes=checkpoint.family.transcribes)
    return CheckedJob(job, rows, columns, checkpoint, answer_columns, started, excerpter)


def open_input(job: Job, excluded: Outputs) -> tuple[Rows, Columns]:
    wanted = []
    for names in job.named_columns().values():
        wanted += names
    rows = open_rows(job.input, excluded, list(dict.fromkeys(wanted)), job.csv, job.dataset)
    _check_column_names(job, rows.schema.names)
    return rows, resolve_columns(rows, job.all_tasks.values(), job.media, job.keep)


def make_scanner(
    job: Job, rows: Rows, columns: Columns, answer_settings: dict[str, Any]
) -> Scanner:
    """For excerpts that are known, so it needs no model."""
    excerpter = make_excerpter(job, columns, transcribes=False)
    return Scanner(_scan_settings(job, rows, columns, excerpter, answer_settings), answer_settings)


def _scan_settings(
    job: Job,
    rows: Rows,
    columns: Columns,
    excerpter: Excerpter | None,
    answer_settings: dict[str, Any],
) -> ScanSettings:
    root = job.media_root or rows.folder
    locator = Locator(root, confined=job.confine_media, or_here=not job.media_root)
    return ScanSettings(
        job.all_tasks,
        columns,
        locator,
        job.fetch,
        job.limits,
        job.own_shard,
        job.recheck,
        pooled="pooled" in answer_settings,
        excerpter=excerpter,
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


def _answer_columns(name: str, task: Task, job: Job) -> AnswerColumns:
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


def _check_column_names(job: Job, known: list[str]) -> None:
    if not (job.prompt or job.messages or job.tasks or job.messages_column in known):
        raise JobError("The job has no `prompt`. Set it in the job file, or pass --prompt.")
    for where, names in job.named_columns().items():
        for name in names:
            if name not in known:
                braces = " Write {{ and }} for literal braces." if where == "The prompt" else ""
                raise JobError(
                    f"{where} names the column '{name}', which the input lacks. "
                    f"{suggest(name, known)}{braces}"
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


def _columns_for_model(columns: Columns, job: Job, family: FamilyEntry) -> Columns:
    """Refuses media that the model can't take. A speech model hears a video's sound track."""
    kinds = {}
    for name, kind in columns.kinds.items():
        if family.transcribes and kind == "video" and name not in job.media:
            kind = "audio"
        if kind in CELL_MODALITIES:
            family.require("image" if kind == DOCUMENT else kind, name)
        kinds[name] = kind
    modalities = family.modalities
    if "image" in modalities:
        modalities += (DOCUMENT,)
    return replace(columns, kinds=kinds, modalities=modalities)


def _check_settings_for_model(job: Job, columns: Columns, family: FamilyEntry) -> None:
    if family.transcribes:
        for task in job.all_tasks.values():
            _check_transcription(task, columns, family)
            if task.stop and job.audio.timestamps:
                raise JobError(
                    "`stop` would cut the text, and not its segments. Remove one of them."
                )
    elif job.audio.for_speech_models:
        raise JobError(
            f"`audio` is for speech models, but for its `track`. Tell {family.name} in the prompt."
        )
    if job.precision == "int8" and not family.modalities:
        raise JobError(
            f"int8 is for encoders, and {family.name} has none. Use precision int8-full or auto."
        )


def _check_transcription(task: Task, columns: Columns, family: FamilyEntry) -> None:
    prompts = [f"{{{name}}}" for name, kind in columns.kinds.items() if kind == "audio"]
    if task.system or task.prompt not in prompts:
        raise JobError(
            f"{family.name} takes a recording and no text. Give no `system`, and a prompt "
            'of only the audio column, such as "{audio}".'
        )
    if task.choices or task.schema_:
        raise JobError(f"{family.name} only transcribes. Remove `choices` and `schema`.")
    if task.reasoning == "separate":
        raise JobError(f"{family.name} only transcribes. Remove `reasoning`.")
