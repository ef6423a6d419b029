"""Encodes items with any model, and proves that the model can take the result back."""

import logging
from collections.abc import Sequence

import torch

from mmbatch.models.errors import cause_of
from mmbatch.models.families.base import EMBEDDINGS, SIDE_INPUT, Embeddings
from mmbatch.models.families.plain import PlainFamily, drawn, inputs_of, item_embeddings
from mmbatch.models.hardware import is_out_of_memory
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.layout import ItemKey, Prompt
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.plain_chat import DecodedItem
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.nn.hooks import ModelInputs
from mmbatch.pipeline.plain.rows import TOKEN_TYPES, Row
from mmbatch.pipeline.plain.runner import Runner

PROBE_KEY = ItemKey(b"probe")
logger = logging.getLogger("mmbatch")


def encode_items(runner: Runner, items: Sequence[Processed]) -> list[Embeddings]:
    """Beside its embeddings, an entry keeps what the model computes positions and masks from."""
    entries = []
    for item in items:
        entry = {EMBEDDINGS: item_embeddings(runner.model, item)}
        for name, tensor in inputs_of(item).items():
            if "grid" in name:
                entry[SIDE_INPUT + name] = tensor
            elif name in TOKEN_TYPES:  # only that the model takes them: they follow from the tokens
                entry[SIDE_INPUT + name] = tensor.new_zeros(0)
        entries.append(entry)
    return entries


def lays_out_alike(family: PlainFamily, modality: str) -> bool:
    """Whether prompts built from items' layouts have the processor's tokens."""
    try:
        # Some processors number a row's items.
        for count in (1, 2) if family.takes_several(modality) else (1,):
            _, prompt, whole = _probe_row(family, modality, count)
            if prompt.token_ids != whole["input_ids"][0].tolist():
                return False
    except Exception as error:  # a processor may raise anything
        logger.debug("An %s has no layout: %s", modality, cause_of(error))
        return False
    return True


@torch.inference_mode()
def takes_embeddings(family: PlainFamily, runner: Runner, modality: str) -> bool:
    """Whether a drawn item gives the same logits, for two steps, from embeddings as from pixels."""
    if runner.is_encoder_decoder or not lays_out_alike(family, modality):
        return False
    processed, prompt, whole = _probe_row(family, modality, 1)
    try:
        (entry,) = encode_items(runner, [processed])
        ours = _two_steps(runner, Row.of(prompt, {PROBE_KEY: entry}, family.processor))
        theirs = _two_steps(runner, Row.whole(whole))
    except Exception as error:  # a model may raise anything
        if is_out_of_memory(error):
            raise
        logger.debug("The model takes no embeddings of %s: %s", modality, cause_of(error))
        return False
    # Both ways do the same arithmetic, so little is allowed for rounding.
    tolerance = max(1e-4, 2 * torch.finfo(runner.model.dtype).eps)
    scale = theirs.nan_to_num(0, 0, 0).abs().max()
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance * float(scale))


def _two_steps(runner: Runner, row: Row) -> torch.Tensor:
    decoding = runner.start([row])
    first = decoding.logits
    decoding.feed([runner.pad_id])
    return torch.cat([first, decoding.logits])


def _probe_row(
    family: PlainFamily, modality: str, count: int
) -> tuple[Processed, Prompt, ModelInputs]:
    media = drawn(modality)
    processed = family.process(modality, media)
    laid_out = LaidOutItem(modality, PROBE_KEY, processed.layout)
    question = "What is this?"
    prompt = family.prompt([Message("user", [*[laid_out] * count, question])])
    whole = family.whole_row([Message("user", [*[DecodedItem(modality, media)] * count, question])])
    return processed, prompt, whole
