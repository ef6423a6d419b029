"""The Triton kernels on a real GPU, with the heads of real models."""

import pytest
import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import selection
from mmbatch.models.kernels.gpu import plan, sharing
from mmbatch.models.kernels.gpu.attention import TritonAttention
from tests.support.gpu_kernels import check_attention, check_rowwise, needs_gpu

pytestmark = [needs_gpu, pytest.mark.usefixtures("no_fallback")]
MODELS = [
    (torch.bfloat16, (28, 4, 128), 16),
    (torch.bfloat16, (9, 3, 64), 16),
    (torch.bfloat16, (8, 4, 256), 16),
    (torch.float16, (32, 32, 96), 1),
    (torch.float16, (16, 1, 72), 5),
    (torch.float32, (9, 3, 80), 16),
]


@pytest.mark.parametrize(("dtype", "shape", "block_tokens"), MODELS)
def test_attention(dtype, shape, block_tokens, monkeypatch):
    placement = Placement(torch.device("cuda", 0), dtype)
    assert issubclass(
        selection.choose_paged_attention(placement, block_tokens, *shape), TritonAttention
    )
    for seed in range(12):
        if seed == 6:  # the random contexts are short
            monkeypatch.setattr(sharing, "LEAST_SHARED_TOKENS", 16)
            monkeypatch.setattr(plan, "LEAST_SPLIT_KEYS", 40)
        check_attention("cuda", dtype, shape, block_tokens, seed, most_chunks=30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("heads", "size", "rotary_width"), [(32, 128, 128), (5, 72, 54)])
def test_rowwise_steps(dtype, heads, size, rotary_width):
    check_rowwise("cuda", dtype, heads, size, rotary_width)
