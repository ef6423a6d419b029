"""The engine as a `Backend`: one device's copy of the model, with the stages that run on it."""

from contextlib import closing
from functools import partial

from mmbatch.models.families.base import Encoder, Family
from mmbatch.models.families.dual_encoders import DualEncoder
from mmbatch.models.hardware import Placement, is_out_of_memory, return_freed_memory, trim_heap
from mmbatch.models.kernels.selection import forget_kernels_in_use, kernels_in_use
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.engine.cache.events import EventLog
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.transcriber import Transcriber
from mmbatch.pipeline.protocol import Encoded, Generated, Handoffs, Mode, Prepared, Setup
from mmbatch.pipeline.stages.device_backend import DeviceBackend
from mmbatch.pipeline.stages.encode import EncodeStage
from mmbatch.pipeline.stages.generate import EngineFactory, GenerateStage
from mmbatch.pipeline.stages.loading import Loader
from mmbatch.pipeline.stages.stored_windows import StoredWindows
from mmbatch.pipeline.stages.vectors import VectorStage


class Replica(DeviceBackend):
    def __init__(self, setup: Setup, number: int, gpu: int) -> None:
        """`number` counts the replicas of this host."""
        super().__init__(setup, gpu)
        forget_kernels_in_use()
        family = self._loader.load("family", setup.family)
        keys = setup.item_keys(self._placement.arithmetic)
        with self._opening_store(setup, keys) as files:
            if isinstance(family, DualEncoder) and setup.mode is not Mode.ENCODE:
                tasks = setup.answering if setup.mode is Mode.ANSWER else ()
                choices = [task.choices or [] for task in tasks]
                self._last_stage = VectorStage(
                    family, self._placement, self._cache.embeddings, choices
                )
            elif setup.mode is Mode.ANSWER:
                events = None
                if setup.engine.events:
                    events = files.enter_context(closing(EventLog(setup.engine.events, number)))
                self._last_stage = self._generate_stage(family, setup, events)
            elif setup.mode is Mode.EMBED:
                self._last_stage = self._pool_stage(family)
            load_encoder = partial(_load_encoder, self._loader, family, self._placement)
            self._encode_stage = EncodeStage(load_encoder, self._cache, keys)

    def encode(self, prepared: Prepared) -> Encoded:
        """The KV cache has most of a GPU, so a very large item may need some of it."""
        try:
            encoded = super().encode(prepared)
            if encoded.stored and self._placement.device.type == "cpu":
                trim_heap()  # the decoder's thread can't reuse what the encoder's threads freed
            if not any("out of memory" in cause for cause in encoded.errors.values()):
                return encoded
        except RuntimeError as error:  # as the encoder was loaded
            if not is_out_of_memory(error):
                raise
        if isinstance(self._last_stage, GenerateStage):
            self._last_stage.give_way()
        return super().encode(prepared)

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
        result = super().generate(handoffs, pin=pin, drain=drain)
        result.kernels = kernels_in_use()
        return result

    def _generate_stage(
        self, family: Family, setup: Setup, events: EventLog | None
    ) -> GenerateStage:
        answerers = Answerers(family, setup.answering)
        _ = family.tokenizer  # now, while the decode worker starts too, and not at the first answer
        decoder = self._loader.load("decoder", partial(family.load_decoder, self._placement))
        return_freed_memory()
        sampler = make_sampler(family, setup)
        make_engine: EngineFactory
        if isinstance(decoder, PackedDecoder):
            make_engine = partial(Engine, decoder, setup.engine, sampler, setup.fingerprint, events)
        else:
            open_stored = partial(StoredWindows, self._store)
            make_engine = partial(Transcriber, decoder, setup.engine, sampler, open_stored)
        return GenerateStage(make_engine, self._cache.embeddings, answerers, setup.commit_seconds)


def _load_encoder(loader: Loader, family: Family, placement: Placement, modality: str) -> Encoder:
    return loader.load(f"{modality} encoder", partial(family.load_encoder, placement, modality))


def make_sampler(family: Family, setup: Setup) -> Sampler:
    penalty = family.generation.repetition_penalty or 1.0
    return Sampler(setup.answering[0], family.end_tokens, penalty)
