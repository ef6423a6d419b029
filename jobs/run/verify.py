"""Answers a job's first rows with mmbatch and with plain transformers, and compares."""

import json
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from mmbatch.jobs.cluster.threads import keep_threads_within_quota
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.run.preflight import check_job, make_setup
from mmbatch.jobs.scan.excerpts import Excerpter
from mmbatch.jobs.scan.scanner import Scanned
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import Location
from mmbatch.jobs.spec.steps import Step
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.settings import Decoding


@dataclass(frozen=True)
class Verdict:
    lines: list[str]
    passed: bool


class _PlainAnswer(NamedTuple):
    response: str
    prompt_tokens: int


def verify_job(job: Job, rows: int) -> Verdict:
    """Both sides answer greedily, in free text. The job's output is left alone."""
    lines = []
    passed = True
    checked = check_job(job, job.output)
    for number, (name, task) in enumerate(checked.job.all_tasks.items()):
        model = checked.models.used[checked.models.of_task[number]]
        if model.checkpoint.family.embeds:
            raise JobError(
                f"`verify` compares text, and {model.checkpoint.family.name} writes none."
            )
        alone = _standing_alone(task, checked.steps[number])
        unused = checked.columns.kinds.keys() - task.template_columns if task.prompt else ()
        own_job = model.job.model_copy(update={"media": job.media | dict.fromkeys(unused, "text")})
        verdict = _verify_task(own_job, alone, rows, checked.excerpter)
        prefix = f"{name}: " if name else ""
        lines += [prefix + line for line in verdict.lines]
        passed = passed and verdict.passed
    return Verdict(lines, passed)


def _standing_alone(task: Task, step: Step) -> Task:
    """Another task's name stands in the place of its answer."""
    texts = {"prompt": task.prompt, "system": task.system}
    for name in step.fills:
        texts = {key: text and text.replace(f"{{{name}}}", name) for key, text in texts.items()}
    examples = [{key: one[key] for key in one.keys() - step.fills.keys()} for one in task.examples]
    return task.model_copy(update=texts | {"examples": examples})


def _verify_task(job: Job, task: Task, rows: int, excerpter: Excerpter | None) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="mmbatch-") as folder:
        trial = _greedy_trial(job, task, rows, Path(folder), excerpter)
        report = run_job(trial, excluded=job.output)
        columns = RowColumns.of(trial.each)
        ours = columns.in_order(pq.read_table(folder)).to_pylist()
    answered = [row for row in ours if not row["error"]]
    lines = [f"row {columns.name_of(row)}: failed: {row['error']}" for row in ours if row["error"]]
    wanted = {number for number, row in enumerate(ours) if not row["error"]}
    theirs = _plain_answers(trial, job.output, wanted)
    same_text = 0
    same_length = 0
    for row, plain in zip(answered, theirs, strict=True):
        same_text += plain.response == row["response"]
        same_length += plain.prompt_tokens == row["prompt_tokens"]
        if plain != (row["response"], row["prompt_tokens"]):
            lines += [
                f"row {columns.name_of(row)}: differs",
                f"  mmbatch:      {row['response']!r} ({row['prompt_tokens']} prompt tokens)",
                f"  transformers: {plain.response!r} ({plain.prompt_tokens} prompt tokens)",
            ]
    lines.append(
        f"Agreement with transformers: {same_text}/{len(ours)} answers, "
        f"{same_length}/{len(ours)} prompt lengths."
    )
    is_exact = report["precision"] == "float32"
    if same_text < len(answered) and not is_exact:
        lines.append(
            f"In {report['precision']}, rounding parts long answers in any two engines. "
            "For an exact check, pass --precision float32."
        )
    return Verdict(lines, same_length == len(ours) and (same_text == len(ours) or not is_exact))


def _greedy_trial(
    job: Job, task: Task, rows: int, output: Path, excerpter: Excerpter | None
) -> Job:
    """The job with this task alone, on its first rows, in free text."""
    changes = {
        "output": output,
        "limit": rows if job.limit is None else min(rows, job.limit),
        "keep": [],
        "tasks": {},
        "prompt": task.prompt,
        "system": task.system,
        "messages": task.messages,
        "max_tokens": task.max_tokens,
        "choices": None,
        "schema_": None,
        "stop": [],
        "temperature": 0.0,
        "label": None,
        "when": {},
        "examples": task.examples,
        "cascade": None,
        "sample": None,
        "redo": [],
        "chat_template_kwargs": task.chat_template_kwargs,
        "repetition_penalty": task.repetition_penalty,
        # What `generate` lacks. They are set, so that they win over a batch line's.
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "loops": "keep",
        "reasoning": "inline",
        "audio": job.audio.model_copy(update={"timestamps": False}),
    }
    if excerpter and not task.messages_column and excerpter.column not in task.template_columns:
        changes["each"] = None
    if task.repetition_penalty is None:  # a line's own then holds
        del changes["repetition_penalty"]
    return job.model_copy(update=changes)


def _plain_answers(job: Job, excluded: Location | None, wanted: set[int]) -> list[_PlainAnswer]:
    """For the output rows with these numbers, in order."""
    if not wanted:
        return []
    import transformers

    from mmbatch.models.hardware import choose_placement

    keep_threads_within_quota()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checked = check_job(job, excluded)
    setup = make_setup(job, checked.checkpoint, Mode.ANSWER)
    family = setup.family()
    placement = choose_placement(job.device, job.precision).in_floats()
    reference = family.reference(placement)
    decoding = partial(setup.decoding, family)
    answers = []
    with closing(checked.scanner({})) as scanner:
        rows = scanner.scan_rows(checked.rows.batches(scanner.column_names, job.limit))
        for index, (scanned,) in enumerate(rows):
            if index not in wanted:
                continue
            messages = _decoded_messages(scanned, decoding)
            options = json.loads(scanned.request.options or "{}")
            max_tokens = options.get("max_tokens", job.max_tokens)
            reference.template_options = options.get(
                "chat_template_kwargs", job.chat_template_kwargs
            )
            reference.repetition_penalty = options.get("repetition_penalty", job.repetition_penalty)
            try:
                answers.append(_PlainAnswer(*reference.answer(messages, max_tokens)))
            except (ValueError, RuntimeError) as error:  # such as for "<image>" in a text cell
                answers.append(_PlainAnswer(f"[{cause_of(error)}]", 0))
    return answers


def _decoded_messages(
    scanned: Scanned, decoding: Callable[[Item], Decoding]
) -> list[dict[str, Any]]:
    """In transformers' form, with the same images, frames and samples that mmbatch gets."""
    from mmbatch.pipeline.media.decode import decode

    messages = []
    for message in scanned.request.messages:
        parts = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
                continue
            modality = part.item.modality
            media = decode(modality, scanned.content(part.item.digest), decoding(part.item))
            parts.append({"type": modality, modality: media})
        messages.append({"role": message.role, "content": parts})
    return messages
