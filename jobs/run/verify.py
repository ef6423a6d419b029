"""Answers a job's first rows with mmbatch and with plain transformers, and compares."""

import json
import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.run.preflight import check_job
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import Location
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import cause_of
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import HashedItem


@dataclass(frozen=True)
class Verdict:
    lines: list[str]
    passed: bool


def verify_job(job: Job, rows: int) -> Verdict:
    """Both sides answer greedily, in free text. The job's output is left alone."""
    verdicts = {name: _verify_task(job, task, rows) for name, task in job.all_tasks.items()}
    lines = [
        f"{name}: {line}" if name else line for name, one in verdicts.items() for line in one.lines
    ]
    return Verdict(lines, all(one.passed for one in verdicts.values()))


def _verify_task(job: Job, task: Task, rows: int) -> Verdict:
    asking = {key: getattr(task, key) for key in ("prompt", "system", "messages", "max_tokens")}
    free: dict[str, Any] = {
        "choices": None,
        "schema_": None,
        "stop": [],
        "temperature": 0.0,
        "label": None,
    }
    with tempfile.TemporaryDirectory(prefix="mmbatch-") as folder:
        limit = rows if job.limit is None else min(rows, job.limit)
        changes = {"output": Path(folder), "limit": limit, "keep": [], "tasks": {}}
        trial = job.model_copy(update=changes | asking | free)
        report = run_job(trial, excluded=job.output)
        ours = pq.read_table(folder).sort_by("row_index").to_pylist()
    answered = [row for row in ours if not row["error"]]
    lines = [f"row {row['row_index']}: failed: {row['error']}" for row in ours if row["error"]]
    theirs = _plain_answers(trial, job.output, [row["row_index"] for row in answered])
    same_text = same_prompt = 0
    for row, (response, prompt_tokens) in zip(answered, theirs, strict=True):
        same_text += response == row["response"]
        same_prompt += prompt_tokens == row["prompt_tokens"]
        if (response, prompt_tokens) != (row["response"], row["prompt_tokens"]):
            lines += [
                f"row {row['row_index']}: differs",
                f"  mmbatch:      {row['response']!r} ({row['prompt_tokens']} prompt tokens)",
                f"  transformers: {response!r} ({prompt_tokens} prompt tokens)",
            ]
    lines.append(
        f"Agreement with transformers: {same_text}/{len(ours)} answers, "
        f"{same_prompt}/{len(ours)} prompt lengths."
    )
    exact = report["precision"] == "float32"
    if same_text < len(answered) and not exact:
        lines.append(
            f"In {report['precision']}, rounding parts long answers in any two engines. "
            "For an exact check, pass --precision float32."
        )
    return Verdict(lines, same_prompt == len(ours) and (same_text == len(ours) or not exact))


def _plain_answers(job: Job, excluded: Location | None, wanted: list[int]) -> list[tuple[str, int]]:
    """transformers gets the same decoded images, frames and samples."""
    if not wanted:
        return []
    import transformers

    from mmbatch.models.hardware import choose_placement
    from mmbatch.pipeline.media.decode import decode

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checked = check_job(job, excluded)
    with closing(checked.scanner({})) as scanner:
        batches = scanner.scan(checked.rows.batches(scanner.column_names, job.limit))
        scanned = [tasks[0].with_content() for _, rows in batches for tasks in rows]
    family = job.setup(checked.checkpoint, generates=True).family()
    reference = family.reference(replace(choose_placement(job.device, job.precision), int8=False))
    video = job.video.with_defaults(*family.video_defaults())

    def content(part: str | HashedItem, contents: dict[Digest, Content]) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        modality, digest = part.item
        return {
            "type": modality,
            modality: decode(modality, contents[digest], video, job.limits),
        }

    answers = []
    for request, contents in (scanned[index] for index in wanted):
        chat = [
            {"role": role, "content": [content(part, contents) for part in parts]}
            for role, parts in request.messages
        ]
        own = json.loads(request.options or "{}")
        try:
            answers.append(reference.answer(chat, own.get("max_tokens", job.max_tokens)))
        except (ValueError, RuntimeError) as error:  # such as for "<image>" in a text cell
            answers.append((f"[{cause_of(error)}]", 0))
    return answers
