"""Without a GPU, the meta device shows tensors that were left on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmbatch.models.families.smolvlm import SmolVLM
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from tests.support.media import picture


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
        assert (
            len({x.device for x in tensors}) <= 1 or "copy_." in str(operator).split("aten.")[1][:6]
        )
        return operator(*args, **kwargs or {})


def test_every_tensor_is_on_the_device(smolvlm):
    family, placement = SmolVLM(smolvlm, {}), Placement(torch.device("meta"), torch.bfloat16)
    processed, key = family.process("image", picture(0)), b"k" * 32
    encoder, decoder = family.load_encoder(placement, "image"), family.load_decoder(placement)
    scheduler, runner = (
        Scheduler(BlockPool(32), 16, 500, 8, frozenset()),
        ModelRunner(decoder, 32, 16),
    )
    for question in ("Is it a cat?", "Is it a car?"):
        prompt = family.chat.prompt(
            [Message("user", [LaidOutItem("image", key, processed.layout), question])]
        )
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"", 16), 4))
    with OneDevice():
        rows = encoder([processed])[0]["embeddings"]
        assert (rows.device.type, rows.dtype) == ("meta", torch.bfloat16)
        from_store = {key: {"embeddings": torch.zeros(rows.shape, dtype=rows.dtype)}}
        for _ in range(2):
            step = scheduler.schedule()
            logits = runner.run(step, from_store)
            assert (logits.device.type, logits.dtype, len(logits)) == ("meta", torch.bfloat16, 2)
            scheduler.complete(step, [1, 2])
