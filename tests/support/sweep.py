"""Runs a tiny checkpoint as a job, and holds every step's logits against transformers' own."""

import logging
import math
import operator
from dataclasses import dataclass
from unittest import mock

import torch

from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families import PLAIN_FAMILY
from mmbatch.models.families.plain import PlainFamily
from mmbatch.models.hardware import choose_placement
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.media.decode import decode
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings
from tests.support.jobs import TOLERANCE, chat_of
from tests.support.media import melody, movie, photo, wav

STEPS = 10
BLOCK = 4
FRAMES = {"frames": 4}
DECODING = Decoding(ImageSettings(), VideoSettings(**FRAMES), Limits())
LEAST_EFFECT = 100 * TOLERANCE  # of another item on the logits, or the comparison shows nothing
TEXTS = ["You check photos, and say what moves. ", "Compare a cat, then say. "]
SUBJECTS = {
    "text": lambda seed: TEXTS[seed],
    "image": photo,
    "video": movie,
    "audio": lambda seed: wav(melody(seed, 1.5)),
}


@dataclass
class Outcome:
    kind: str  # engine, transformers, refused, not built, or WRONG
    note: str = ""
    error: float | None = None


def try_checkpoint(jobs, folder, modality, **settings):
    """Chunks cut every prompt, two rows share a prefix, and there is KV for only one to end."""
    subject = SUBJECTS[modality]
    pairs = [(0, "Is there a cat?"), (0, "What is it?"), (1, "Is there a cat?")]
    rows = [{modality: subject(seed), "question": question} for seed, question in pairs]
    try:
        checkpoint = find_checkpoint(str(folder), adapter=settings.get("adapter"))
    except JobError as error:
        return Outcome("refused", str(error))
    try:
        prompts, expected = _generated(checkpoint, modality, rows)
    except Exception as error:
        return Outcome("not built", f"transformers can't run it. {cause_of(error)}")
    shared = list(map(operator.eq, *prompts[:2])).index(False)
    together = max(len(prompts[0]) + len(prompts[1]) - shared, len(prompts[2]))
    engine = {
        "block_tokens": BLOCK,
        "batch_tokens": len(prompts[0]) // 3 + 1,
        "kv_tokens": BLOCK * math.ceil((together + STEPS) / BLOCK),
    }
    settings |= {"prompt": f"{{{modality}}}{{question}}", "max_tokens": STEPS, "video": FRAMES}
    preempt = mock.patch.object(
        Scheduler, "_preempt_youngest", autospec=True, side_effect=Scheduler._preempt_youngest
    )
    warn = mock.patch.object(logging.getLogger("mmbatch"), "warning")
    never_end = mock.patch.object(PlainFamily, "end_tokens", frozenset())
    try:
        with preempt as preemptions, warn as warnings, never_end:
            result = jobs.run(rows, model=folder, engine=engine, **settings)
    except JobError as error:
        return Outcome("refused", str(error))
    if any(result.column("error")):
        return Outcome("refused", next(filter(None, result.column("error"))))
    error = _largest_error(result, prompts, expected)
    backend = result.report["backend"]
    if not error <= TOLERANCE:
        return Outcome("WRONG", f"on {backend}", error)
    if backend == "transformers":
        notes = [call.args[1] for call in warnings.call_args_list if "engine can't" in call.args[0]]
        return Outcome(backend, notes[0], error)
    if (expected[0][0] - expected[2][0]).abs().max() < LEAST_EFFECT:
        return Outcome("not built", f"its logits ignore the {modality}", error)
    reused = result.report["prefill_tokens"] < result.report["prompt_tokens"]
    return Outcome(backend, "" if preemptions.called and reused else "not strained", error)


@torch.inference_mode()
def _generated(checkpoint, modality, rows):
    """Each row's tokens, and the logits of `generate`'s steps."""
    family_class = checkpoint.family.family_class(PLAIN_FAMILY)
    family = family_class(checkpoint.folder, {}, adapter=checkpoint.adapter_folder)
    reference = family.reference(choose_placement("cpu", "float32"))
    prompts = []
    logits = []
    for row in rows:
        subject = row[modality]
        if modality in ("video", "audio"):
            subject = decode(modality, subject, DECODING)
        inputs = reference.inputs(chat_of(subject, row["question"]))
        prompts.append(inputs["input_ids"][0].tolist())
        inputs |= {"return_dict_in_generate": True, "output_logits": True}
        logits.append(torch.cat(reference.generate(inputs, STEPS).logits))
        if logits[-1].isnan().any():
            raise ValueError("its logits are NaN")
    return prompts, logits


def _largest_error(result, prompts, expected):
    errors = []
    for index, (prompt, theirs) in enumerate(zip(prompts, expected, strict=True)):
        trace = result.trace(index)
        ours = torch.stack(trace.logits)
        steps = min(len(ours), len(theirs))
        if trace.prompt != prompt or steps < min(len(theirs), 2):
            return math.inf
        # Generation settings may force a step's token, and a model may rule tokens out.
        is_free = ~ours[:steps].isneginf().any(1, keepdim=True) & ~(theirs[:steps] < -1e4)
        errors.append(float((ours[:steps] - theirs[:steps])[is_free].abs().max()))
    return max(errors)
