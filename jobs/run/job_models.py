"""Finds the models that a job's tasks and cascades use, and refuses what one of them can't do."""

import logging
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from mmbatch.jobs.scan.columns import MESSAGES, Columns
from mmbatch.jobs.spec.answer_settings import differences, shared_settings
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.model_keys import ModelKeys
from mmbatch.jobs.spec.served import check_served
from mmbatch.jobs.spec.task import Task
from mmbatch.models.checkpoint import Checkpoint, find_checkpoint
from mmbatch.models.errors import JobError
from mmbatch.models.families import FamilyEntry
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, DOCUMENT
from mmbatch.pipeline.server.model import served_model
from mmbatch.pipeline.settings import AudioSettings

NO_CHOICES = "`cascade` needs `choices`, whose scores say how sure an answer is."
logger = logging.getLogger("mmbatch")


@dataclass
class JobModel:
    """A checkpoint with one set of media settings."""

    job: Job  # as if all its tasks had these model keys
    checkpoint: Checkpoint
    tasks: list[int] = field(default_factory=list)  # that it answers, also as a cheap stage

    def is_like(self, job: Job) -> bool:
        keys = (*ModelKeys.model_fields, "precision")
        return all(getattr(job, key) == getattr(self.job, key) for key in keys)


@dataclass(frozen=True)
class JobModels:
    own: JobModel  # the job's, which no task may use
    used: list[JobModel]  # by their numbers. Cheap stages come last
    of_task: list[int]
    of_cheap_stage: dict[int, int]  # by task

    @property
    def families(self) -> list[FamilyEntry]:
        """For each task."""
        return [self.used[number].checkpoint.family for number in self.of_task]

    def answer_settings(self, fingerprint: str, *, pooled: bool = False) -> dict[str, Any]:
        """`fingerprint` stands for the job's own model."""
        job = self.own.job
        settings = job.answer_settings(fingerprint, pooled)
        if pooled:
            return settings

        def shared_of(number: int) -> dict[str, Any]:
            model = self.used[number]
            is_own = model.checkpoint == self.own.checkpoint
            weights = fingerprint if is_own else model.checkpoint.fingerprint()
            return shared_settings(model.job.answer_settings(weights))

        for number, (name, task) in enumerate(job.all_tasks.items()):
            of_task = settings["tasks"][name] if name else settings
            shared = shared_of(self.of_task[number])
            of_task |= differences(shared, settings)
            if task.cascade:
                cheap = differences(shared_of(self.of_cheap_stage[number]), shared)
                of_task["cascade"] = cheap | {"agreement": task.cascade.agreement}
        return settings


def find_models(job: Job) -> JobModels:
    @cache
    def checkpoint_of(model: str, revision: str | None, adapter: str | None) -> Checkpoint:
        if job.used_server:
            return served_model(model, job.used_server)
        return find_checkpoint(model, revision, adapter)

    def model_of(own_job: Job) -> JobModel:
        return JobModel(own_job, checkpoint_of(own_job.model, own_job.revision, own_job.adapter))

    used: list[JobModel] = []

    def use(task: int, own_job: Job) -> int:
        if not any(model.is_like(own_job) for model in used):
            used.append(model_of(own_job))
        number = [model.is_like(own_job) for model in used].index(True)
        used[number].tasks.append(task)
        return number

    tasks = list(job.all_tasks.values())
    of_task = [use(number, job.with_model_of(task)) for number, task in enumerate(tasks)]
    of_cheap_stage = {}
    for number, task in enumerate(tasks):
        if task.cascade:
            if not task.choices:
                raise JobError(NO_CHOICES)
            of_cheap_stage[number] = use(
                number, job.with_model_of(task).with_model_of(task.cascade)
            )
            if of_cheap_stage[number] == of_task[number]:
                raise JobError(
                    "`cascade` asks just as its task does. Give it a cheaper `processor`, `image`, "
                    "`video`, `precision` or `model`."
                )
    if job.cascade and not of_cheap_stage:
        raise JobError(NO_CHOICES)
    _drop_keys_for_other_models(job, used)
    return JobModels(model_of(job), used, of_task, of_cheap_stage)


def columns_for_models(columns: Columns, models: JobModels) -> Columns:
    """Refuses media that a model can't take. A speech model hears a video's sound track."""
    job = models.own.job
    tasks = list(job.all_tasks.values())
    kinds = {}
    for name, kind in columns.kinds.items():
        families = [
            model.checkpoint.family
            for model in models.used
            if any(name in tasks[number].template_columns for number in model.tasks)
        ]
        is_only_heard = bool(families) and all(family.transcribes for family in families)
        is_heard = kind == "video" and not (is_only_heard and name in job.media)
        for family in families if kind in CELL_MODALITIES else ():
            if not (is_heard and family.transcribes):
                family.require("image" if kind == DOCUMENT else kind, name)
        kinds[name] = "audio" if is_heard and is_only_heard else kind
    modalities = [one for model in models.used for one in model.checkpoint.family.modalities]
    if "image" in modalities:
        modalities.append(DOCUMENT)
    return replace(columns, kinds=kinds, modalities=tuple(dict.fromkeys(modalities)))


def modalities_of(model: JobModel, columns: Columns) -> set[str]:
    """That its requests may have."""
    tasks = list(model.job.all_tasks.values())
    kinds = set()
    for task in (tasks[number] for number in model.tasks):
        kinds |= {
            columns.kinds.get(name) for name in [*task.template_columns, task.messages_column or ""]
        }
    if DOCUMENT in kinds:
        kinds.add("image")
    taken = set(model.checkpoint.family.modalities)
    return taken if MESSAGES in kinds else taken & kinds


def check_model(model: JobModel, columns: Columns, *, answers: bool, is_another: bool) -> None:
    """`answers` is False for `mmbatch encode`. `is_another` than the job's own."""
    job = model.job
    family = model.checkpoint.family
    if job.used_server and is_another:
        check_served(job)
    all_tasks = list(job.all_tasks.values())
    for task in (all_tasks[number] for number in model.tasks):
        if family.transcribes:
            _check_transcription(task, columns, job, family)
        elif family.embeds and answers:
            _check_classification(task, columns, family)
    if job.audio.for_speech_models and not family.transcribes:
        raise JobError(
            f"`audio` is for speech models, but for its `track`. Tell {family.name} in the prompt."
        )
    if job.precision == "int8" and not family.modalities:
        raise JobError(
            f"int8 is for encoders, and {family.name} has none. Use precision int8-full or auto."
        )


def _drop_keys_for_other_models(job: Job, used: list[JobModel]) -> None:
    """The job's `audio` is for its speech model, and its `int8` for those with an encoder."""
    families = [model.checkpoint.family for model in used]
    for model, family in zip(used, families, strict=True):
        changes: dict[str, Any] = {}
        if any(one.transcribes for one in families) and not family.transcribes:
            changes["audio"] = AudioSettings(track=model.job.audio.track)
        is_jobs_int8 = job.precision == model.job.precision == "int8"
        if is_jobs_int8 and any(one.modalities for one in families) and not family.modalities:
            changes["precision"] = "auto"
        model.job = model.job.model_copy(update=changes)


def _check_transcription(task: Task, columns: Columns, job: Job, family: FamilyEntry) -> None:
    prompts = [f"{{{name}}}" for name, kind in columns.kinds.items() if kind in ("audio", "video")]
    if task.system or task.prompt not in prompts:
        raise JobError(
            f"{family.name} takes a recording and no text. Give no `system`, and a prompt "
            'of only the audio column, such as "{audio}".'
        )
    if task.choices or task.schema_:
        raise JobError(f"{family.name} only transcribes. Remove `choices` and `schema`.")
    if task.reasoning == "separate":
        raise JobError(f"{family.name} only transcribes. Remove `reasoning`.")
    if task.examples:
        raise JobError(f"{family.name} only transcribes. Remove `examples`.")
    if task.stop and job.audio.timestamps:
        raise JobError("`stop` would cut the text, and not its segments. Remove one of them.")


def _check_classification(task: Task, columns: Columns, family: FamilyEntry) -> None:
    if not task.choices:
        raise JobError(
            f"{family.name} writes no text. Give it `choices`, or write its vectors with "
            "`mmbatch encode --embeddings`."
        )
    if task.cascade:  # the rest of the task is for the other stage
        return
    if task.examples or task.generates or task.logprobs:
        raise JobError(f"{family.name} only scores. Remove `examples`, `reasoning` and `logprobs`.")
    media = [name for name in task.template_columns if columns.kinds.get(name) in CELL_MODALITIES]
    if task.prompt and not media:
        raise JobError(f"{family.name} holds `choices` against images, and the prompt has none.")
    words = task.prompt or ""
    for name in media:
        words = words.replace(f"{{{name}}}", "")
    if task.system or words.strip():
        logger.warning(
            "%s reads no prompt: it holds the image against each choice. Put the words into "
            'the choices, as in "a photo of a cat".',
            family.name,
        )
