"""How much of a device's memory the KV cache gets."""

import math
from collections.abc import Callable

import torch

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement, is_out_of_memory, return_freed_memory
from mmbatch.models.inputs.layout import Prompt
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.engine.active_embeddings import MOST_BYTES, ActiveEmbeddings
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.host.limits import free_memory
from mmbatch.pipeline.settings import EngineSettings, Sampling

ENCODER_SHARE = 8  # of a GPU, an eighth is for the encoder, which loads only on the first miss
LEAST_SHARE = 4  # of what is free, the KV cache gets a quarter whatever a step needs


def own_free_bytes(placement: Placement, settings: EngineSettings) -> int:
    """What a replica sizes its caches by. On a CPU, all of their KV caches take at most half."""
    if placement.device.type != "cpu" or settings.kv_tokens:
        return placement.free_bytes()
    return min(placement.free_bytes(), free_memory()) * 2 // max(settings.replicas or 1, 2)


def token_bytes(decoder: PackedDecoder) -> int:
    return 2 * math.prod(decoder.kv_shape) * decoder.placement.dtype.itemsize


def check_kv_tokens(decoder: PackedDecoder, asked: int, free_bytes: int) -> None:
    free_tokens = free_bytes // token_bytes(decoder)
    if asked > free_tokens:
        raise JobError(f"engine.kv_tokens is {asked}, but free memory holds about {free_tokens}.")


def gpu_kv_bytes(free_bytes: int, total_bytes: int, step_bytes: int, halvings: int) -> int:
    """A step's memory counts twice, since CUDA graphs keep theirs apart.

    Once memory has run out, the measure was too low, so the cache gives up half of its share.
    """
    others = 2 * step_bytes + MOST_BYTES + total_bytes // ENCODER_SHARE
    return max((free_bytes - others) >> min(halvings, 1), free_bytes // LEAST_SHARE)


@torch.inference_mode()
def measure_step_bytes(
    decoder: PackedDecoder, block_tokens: int, batch_tokens: int, max_sequences: int
) -> int:
    """The peak of the largest step, with the costliest sampling, on a cache of its own."""
    rows = min(max_sequences, batch_tokens)
    length = min(math.ceil(batch_tokens / rows), decoder.context_tokens - 1)
    blocks = rows * math.ceil(length / block_tokens)
    states = StatePool(rows, 1) if decoder.state_shape else None
    runner = ModelRunner(decoder, blocks, block_tokens, states.size if states else 0)
    scheduler = Scheduler(BlockPool(blocks), block_tokens, rows * length, rows, frozenset(), states)
    scheduler.waiting += [Sequence(b"", Prompt([0] * length), None, 1) for _ in range(rows)]
    step = scheduler.schedule()
    sampler = Sampler(Sampling(temperature=1, top_p=0.9), frozenset(), repetition_penalty=1.1)

    def compute() -> None:
        sampler(runner.run(step, ActiveEmbeddings()), scheduler.running)

    try:
        return peak_bytes(compute, decoder.placement.device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return torch.cuda.mem_get_info(decoder.placement.device)[1]  # steps will halve to fit


def peak_bytes(compute: Callable[[], None], device: torch.device) -> int:
    """What torch takes from the device beyond what it holds, with its allocator's waste."""
    return_freed_memory()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    compute()
    return torch.cuda.max_memory_reserved(device) - before


@torch.inference_mode()
def capture_largest_graph(runner: ModelRunner, block_tokens: int) -> None:
    """Later graphs then fit in its memory. In rising order, each would take more."""
    if not (runner.graphs and runner.graphs.takes_prefills):
        return
    scheduler = Scheduler(BlockPool(1), block_tokens, 1, 1, frozenset())
    scheduler.waiting.append(Sequence(b"", Prompt([0]), None, 1))
    try:
        runner.run_graph(scheduler.schedule(), ActiveEmbeddings(), runner.graphs.most_tokens - 1)
    except RuntimeError as error:
        if not is_out_of_memory(error):  # steps will halve to fit
            raise
