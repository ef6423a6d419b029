"""One device's copy of the model, with the stages that run on it."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import torch

from mmbatch.models.families.base import Family
from mmbatch.models.hardware import choose_placement, return_freed_memory
from mmbatch.models.nn.decoder import Decoder
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.events import EventLog
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.transcriber import Transcriber
from mmbatch.pipeline.keys import ItemKeys
from mmbatch.pipeline.protocol import Generated, Hardware, Setup
from mmbatch.pipeline.request import RequestHash
from mmbatch.pipeline.stages.encode import EncodeStage
from mmbatch.pipeline.stages.generate import GenerateStage
from mmbatch.pipeline.stages.pool import PoolStage
from mmbatch.pipeline.store.store import Store


class Replica:
    def __init__(self, setup: Setup, index: int) -> None:
        placement = self._placement = choose_placement(setup.device, setup.precision, index)
        if placement.device.type == "cuda":
            torch.cuda.set_device(placement.device)
        family = setup.family()
        self._generator: GenerateStage | PoolStage | None = None
        with ExitStack() as files:
            self._store = files.enter_context(closing(Store(setup.store, setup.store_size)))
            if setup.generates:
                path = setup.engine.events
                events = files.enter_context(closing(EventLog(path, index))) if path else None
                answerers = Answerers(family, setup.answering)
                make_engine = self._load_decoder(family, setup, events)
                self._generator = GenerateStage(
                    make_engine, self._store, answerers, setup.commit_seconds
                )
            elif setup.pools:
                self._generator = PoolStage(
                    self._store, family.config.get_text_config().hidden_size
                )
            self.close = files.pop_all().close
        keys = ItemKeys(setup.fingerprint, placement.arithmetic, setup.processor, setup.video)
        receiver = EncodeStage(family, placement, self._store, keys)
        self.look_up, self.encode = receiver.look_up, receiver.encode

    def hardware(self) -> Hardware:
        device = self._placement.device.type
        replicas = torch.cuda.device_count() if device == "cuda" else 1
        return Hardware(device, self._placement.precision, replicas)

    def reset(self, halvings: int) -> None:
        """Forget what an earlier lane left here."""
        self._store.release_all()
        if self._generator:
            self._generator.reset(halvings)

    def generate(
        self, handoffs: dict[RequestHash, bytes], pin: bytes | None, drain: bool
    ) -> Generated:
        """Hand a shard over. The engine copies its embeddings, so its pins can then go."""
        result = self._generator.generate(handoffs, drain) if self._generator else Generated()
        if pin:
            self._store.release(pin)
        return result

    def _load_decoder(
        self, family: Family, setup: Setup, events: EventLog | None
    ) -> Callable[[int], Engine | Transcriber]:
        decoder = family.load_decoder(self._placement)
        return_freed_memory()
        sampler = Sampler(
            setup.answering[0], family.end_tokens, family.generation.repetition_penalty or 1.0
        )
        if isinstance(decoder, Decoder):
            return partial(Engine, decoder, setup.engine, sampler, setup.fingerprint, events)
        return partial(Transcriber, decoder, setup.engine, sampler)
