"""Answers a job's first rows with mmbatch and with plain transformers, and compares."""

import tempfile
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from mmbatch.jobs.columns import resolve_columns
from mmbatch.jobs.job import Job
from mmbatch.jobs.locations import Location
from mmbatch.jobs.runner import run_job
from mmbatch.jobs.scan import ScannedRow, Scanner
from mmbatch.jobs.sources import open_rows
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import cause_of
from mmbatch.pipeline.request import MediaPart


@dataclass(frozen=True)
class Verdict:
    lines: list[str]
    passed: bool


def verify_job(job: Job, rows: int) -> Verdict:
    """Both sides answer greedily, in the job's precision. The job's output is left alone."""
    with tempfile.TemporaryDirectory(prefix="mmbatch-") as folder:
        limit = rows if job.limit is None else min(rows, job.limit)
        changes = {"output": Path(folder), "limit": limit, "temperature": 0.0, "keep": []}
        trial = job.model_copy(update=changes)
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
    rows, checkpoint = open_rows(job.input, excluded), find_checkpoint(job.model, job.revision)
    columns = resolve_columns(job, rows).for_model(job, checkpoint.family)
    with closing(Scanner(job, columns, rows.folder, {})) as scanner:
        batches = rows.batches(list(columns.kinds), job.limit)
        scanned = list(chain.from_iterable(map(scanner.scan, batches)))
    family = job.setup(checkpoint, generates=True).family()
    reference = family.reference(choose_placement(job.device, job.precision))
    video = job.video.with_defaults(*family.video_defaults())

    def content(part: str | MediaPart, row: ScannedRow) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        modality, digest = part.item
        return {
            "type": modality,
            modality: decode(modality, row.sources[digest], video, job.limits),
        }

    answers = []
    for row in (scanned[index] for index in wanted):
        chat = [
            {"role": role, "content": [content(part, row) for part in parts]}
            for role, parts in row.request.messages
        ]
        try:
            answers.append(reference.answer(chat, job.max_tokens))
        except (ValueError, RuntimeError) as error:  # such as for "<image>" in a text cell
            answers.append((f"[{cause_of(error)}]", 0))
    return answers
