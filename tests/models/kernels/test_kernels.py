"""Each tuned kernel against the plain formula, whether or not this machine would choose it."""

import pytest
import torch
import torch.nn.functional as F

from mmbatch.models import hardware
from mmbatch.models.kernels import tuned_linear
from mmbatch.models.kernels.attention import CacheSizedAttention
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.per_core import map_per_core


@pytest.mark.parametrize("avx512", [True, False])
@pytest.mark.parametrize(
    ("kernel", "dtype", "has_operator"),
    [
        (Linear, torch.float32, None),
        (Linear, torch.bfloat16, None),
        (tuned_linear.PackedLinear, torch.float32, tuned_linear.has_onednn),
        (tuned_linear.PackedLinear, torch.bfloat16, tuned_linear.has_onednn),
        (tuned_linear.HalfStoredLinear, torch.float32, tuned_linear.has_fbgemm),
    ],
)
def test_linear(kernel, dtype, has_operator, avx512, monkeypatch):
    if has_operator and not has_operator(dtype):
        pytest.skip("torch lacks the operator for this type on this machine")
    monkeypatch.setattr(tuned_linear, "cpu_has", lambda *features: avx512)
    torch.manual_seed(0)
    x, weight, bias, residual = (torch.randn(s) for s in [(9, 40), (24, 40), (24,), (9, 24)])
    weight = weight.bfloat16().float()
    layer, plain = kernel(weight.to(dtype) / 4, bias.to(dtype)), F.linear(x, weight / 4, bias)
    x, tolerance = x.to(dtype), 1e-5 if dtype == torch.float32 else 0.08
    for result, expected in [
        (layer(x), plain),
        (layer.gelu(x), F.gelu(plain, approximate="tanh")),
        (layer.gelu(x, exact=True), F.gelu(plain)),
        (layer.add_to(residual.to(dtype, copy=True), x), residual + plain),
    ]:
        assert (result - expected).abs().max() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_cache_sized_attention(dtype, tolerance):
    torch.manual_seed(0)
    attention = CacheSizedAttention()
    for tiles, tokens in [(1, 80), (2, 80), (1, 100), (3, 16)]:
        qkv = torch.randn(tiles, tokens, 3, 3, 8).permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(*qkv)
        assert (attention(*qkv.to(dtype)) - expected).abs().max() < tolerance


@pytest.mark.parametrize(("feature", "precision"), [("avx2", "float32"), ("amx_bf16", "bfloat16")])
def test_auto_precision_follows_the_hardware(feature, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert hardware.choose_placement("cpu").precision == precision


def test_only_weights_that_fit_are_stored_in_sixteen_bits():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    fits = tuned_linear.HalfStoredLinear.loses_nothing
    assert fits(weight.bfloat16().float())
    assert not any(
        fits(w)
        for w in (weight, weight.bfloat16().float() * 2**17, weight.bfloat16().float() / 2**17)
    )


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_tiles_per_core_keep_their_order_and_the_thread_count(count):
    tiles, threads = [torch.tensor(n) for n in range(count)], torch.get_num_threads()
    assert map_per_core(torch.neg, tiles) == [-tile for tile in tiles]
    assert torch.get_num_threads() == threads
