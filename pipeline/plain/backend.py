"""transformers as a `Backend`: one device's copy of the model, with the stages that run on it."""

import dataclasses
import logging
from collections.abc import Iterable
from functools import partial

import safetensors.torch

from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families.base import Embeddings
from mmbatch.models.families.plain import PlainFamily
from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.plain.batcher import Batcher
from mmbatch.pipeline.plain.embed import encode_items, takes_embeddings
from mmbatch.pipeline.plain.prepare import PreparedRows
from mmbatch.pipeline.plain.proofs import Proofs, plain_keys
from mmbatch.pipeline.plain.runner import Runner
from mmbatch.pipeline.protocol import Encoded, Mode, Prepared, Setup, StoreLookup
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.stages.device_backend import DeviceBackend
from mmbatch.pipeline.stages.encode import EncodeStage
from mmbatch.pipeline.stages.generate import GenerateStage
from mmbatch.pipeline.stages.replica import make_sampler

logger = logging.getLogger("mmbatch")


class PlainBackend(DeviceBackend):
    def __init__(self, setup: Setup, gpu: int) -> None:
        super().__init__(setup, gpu)
        if self._placement.int8:
            why = f" The engine can't run this model: {setup.obstacle}." if setup.obstacle else ""
            raise JobError(
                f"{setup.precision} is for the engine. With transformers, use `auto`.{why}"
            )
        family = setup.family()
        assert isinstance(family, PlainFamily)
        family.check()
        self._family = family
        self._mode = setup.mode
        answerers = _answerers(family, setup)
        model = self._loader.load("model", partial(family.plain_model, self._placement))
        self._runner = Runner(model, family.text_token)
        self._row_inputs: dict[ItemKey, bytes] = {}  # between `encode` and `generate`
        self._takes: dict[str, bool] = {}  # embeddings, by modality
        keys = plain_keys(setup, self._placement)
        with self._opening_store(setup, keys):
            self._proofs = Proofs(self._store, keys)
            encoder = partial(encode_items, self._runner)
            self._encode_stage = EncodeStage(lambda modality: encoder, self._cache, keys)
            if setup.mode is Mode.ANSWER:
                sampler = make_sampler(family, setup)
                batcher = partial(Batcher, family, self._runner, setup.engine, sampler)
                self._last_stage = GenerateStage(
                    batcher, self._tensors, answerers, setup.commit_seconds
                )
            else:
                if not any(map(self._takes_embeddings, family.modalities)):
                    raise _nothing_to_encode(family.modalities)
                self._last_stage = self._pool_stage(family)

    def reset(self, halvings: int) -> None:
        self._row_inputs.clear()
        super().reset(halvings)

    def look_up(self, items: list[Item]) -> StoreLookup:
        """Without keys, the parcel's rows are prepared whole."""
        self._use_device()  # a proof runs the model
        modalities = sorted({item.modality for item in items})
        lacking = [modality for modality in modalities if not self._takes_embeddings(modality)]
        if lacking and self._mode is not Mode.ANSWER:
            raise _nothing_to_encode(lacking)
        return self._encode_stage.look_up([] if lacking else items)

    def encode(self, prepared: Prepared) -> Encoded:
        if not isinstance(prepared, PreparedRows):
            return super().encode(prepared)
        for request, inputs in prepared.inputs.items():
            self._row_inputs[ItemKey(request)] = inputs
        shipped_bytes = sum(map(len, prepared.inputs.values()))
        return Encoded(dataclasses.replace(prepared, inputs={}), [], {}, shipped_bytes, 0.0)

    def _tensors(self, key: ItemKey) -> Embeddings | None:
        if key in self._row_inputs:
            return safetensors.torch.load(self._row_inputs.pop(key))
        return self._cache.embeddings(key)

    def _takes_embeddings(self, modality: str) -> bool:
        if modality not in self._takes:
            takes = self._proofs.outcome(modality)
            if takes is None:
                takes = takes_embeddings(self._family, self._runner, modality)
                self._proofs.remember(modality, takes=takes)
            if not takes and self._mode is Mode.ANSWER:
                logger.warning(
                    "This model takes no ready embeddings of %s, so each row's is encoded anew.",
                    modality,
                )
            self._takes[modality] = takes
        return self._takes[modality]


def _answerers(family: PlainFamily, setup: Setup) -> Answerers:
    try:
        return Answerers(family, setup.answering)
    except JobError:
        raise
    except ValueError as error:  # llguidance can't tell which bytes the tokens stand for
        raise JobError(
            f"A `schema` can't be enforced with this model's tokenizer ({cause_of(error):.80})."
        ) from error


def _nothing_to_encode(modalities: Iterable[str]) -> JobError:
    return JobError(
        f"This model takes no ready embeddings of {' or '.join(modalities) or 'media'}, so "
        "`encode` has nothing to keep. `run` works without."
    )
