"""Whether the generic family serves the user's checkpoint. What isn't known is checked."""

import gc
import logging
from typing import NamedTuple

import torch

from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families.generic.family import GenericFamily
from mmbatch.models.families.generic.survey import Unfit
from mmbatch.models.hardware import (
    Placement,
    choose_placement,
    is_out_of_memory,
    return_freed_memory,
)
from mmbatch.pipeline.plain.comparison import Comparison
from mmbatch.pipeline.plain.embed import lays_out_alike
from mmbatch.pipeline.plain.verdicts import TEXT, VerdictFile, Verdicts
from mmbatch.pipeline.protocol import Setup

logger = logging.getLogger("mmbatch")


class Outlook(NamedTuple):
    obstacle: str | None
    is_certain: bool


def generic_obstacle(setup: Setup, gpu: int) -> str | None:
    """Why the engine can't answer this job, if it can't. The weights are freed again."""
    placement = choose_placement(setup.device, setup.precision, gpu)
    placement = placement.in_floats()  # int8 is meant to differ
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    outlook = generic_outlook(setup, placement)
    if outlook.is_certain:
        return outlook.obstacle
    file = VerdictFile(setup, placement)
    known = file.read()
    verdicts = _check(setup, placement, [name for name in _subjects(setup) if name not in known])
    file.add(verdicts)
    gc.collect()
    return_freed_memory()
    return _first_obstacle(verdicts)


def generic_outlook(setup: Setup, placement: Placement) -> Outlook:
    """What earlier checks, the configuration and the processor say. It loads no weights."""
    subjects = _subjects(setup)
    remembered = VerdictFile(setup, placement.in_floats()).read()
    verdicts = {name: remembered[name] for name in subjects if name in remembered}
    if _first_obstacle(verdicts) or len(verdicts) == len(subjects):
        return Outlook(_first_obstacle(verdicts), is_certain=True)
    family = _family(setup)
    family.check()
    try:
        family.check_configuration()
    except Exception as error:  # a model may raise anything
        return Outlook(_cause(error, "its configuration"), is_certain=True)
    for modality in setup.modalities:
        if not lays_out_alike(family, modality):
            return Outlook(f"its processor can't lay out one {modality} alone", is_certain=True)
    return Outlook(None, is_certain=False)


def _check(setup: Setup, placement: Placement, subjects: list[str]) -> Verdicts:
    """transformers answers first, while its model is untouched. It stops at the first failure."""
    family = _family(setup)
    family.model(placement)  # what can't be loaded is refused, since no back end could run it
    verdicts: Verdicts = {}
    comparisons = {}
    subject = TEXT
    try:
        decoder = family.untuned_decoder(placement)
        for subject in subjects:
            comparisons[subject] = Comparison(family, decoder, None if subject == TEXT else subject)
        for subject, comparison in comparisons.items():
            comparison.check_engine()
            verdicts[subject] = None
    except Exception as error:  # a model may raise anything
        verdicts[subject] = _cause(error, subject)
    return verdicts


def _cause(error: Exception, subject: str) -> str:
    if is_out_of_memory(error):  # which says nothing of the model, and must not be remembered
        raise JobError("Memory ran out as the model was checked.") from error
    if isinstance(error, Unfit):
        return str(error)
    logger.debug("The check on %s failed.", subject, exc_info=error)
    return f"the check on {subject} failed ({cause_of(error):.200})"


def _family(setup: Setup) -> GenericFamily:
    family = setup.family()
    assert isinstance(family, GenericFamily)
    return family


def _subjects(setup: Setup) -> list[str]:
    return [TEXT, *setup.modalities]


def _first_obstacle(verdicts: Verdicts) -> str | None:
    return next(filter(None, verdicts.values()), None)
