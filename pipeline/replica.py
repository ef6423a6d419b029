"""One device's copy of the model, with the stages that run on it."""

from functools import partial

import torch

from mmbatch.models.hardware import choose_placement
from mmbatch.pipeline.encode import Receiver
from mmbatch.pipeline.engine.block_keys import BlockKey
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.generate import Generator
from mmbatch.pipeline.keys import ItemKeys, hash_fields
from mmbatch.pipeline.messages import Generated, Hardware, Setup
from mmbatch.pipeline.request import RequestHash
from mmbatch.pipeline.store.store import Store


class Replica:
    def __init__(self, setup: Setup, index: int) -> None:
        placement = self._placement = choose_placement(setup.device, setup.precision, index)
        family = setup.checkpoint.family.adapter_class()(setup.checkpoint.folder, setup.processor)
        self._generator = None
        if setup.generates:
            root = BlockKey(hash_fields(setup.weights, placement.precision))
            decoder = family.load_decoder(placement)
            engine = Engine(decoder, setup.engine, setup.sampling, family.end_tokens, root)
            to_text = partial(family.tokenizer.decode, skip_special_tokens=True)
        self._store = Store(setup.store, setup.store_size)
        if setup.generates:
            self._generator = Generator(engine, self._store, to_text, setup.commit_seconds)
        keys = ItemKeys(setup.weights, placement.precision, setup.processor)
        receiver = Receiver(family, placement, self._store, keys)
        self.look_up, self.encode = receiver.look_up, receiver.encode

    def hardware(self) -> Hardware:
        device = self._placement.device.type
        replicas = torch.cuda.device_count() if device == "cuda" else 1
        return Hardware(device, self._placement.precision, replicas)

    def generate(
        self, handoffs: dict[RequestHash, bytes], lease: bytes | None, drain: bool
    ) -> Generated:
        """Hand a shard over. The engine copies its embeddings, so its pins can then go."""
        result = self._generator.generate(handoffs, drain) if self._generator else Generated()
        if lease:
            self._store.release(lease)
        return result

    def close(self) -> None:
        self._store.close()
