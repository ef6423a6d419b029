"""Each tuned kernel against the plain formula, whether or not this machine would choose it."""

import pytest
import torch
import torch.nn.functional as F

from mmbatch.models import hardware
from mmbatch.models.kernels import linear
from mmbatch.models.kernels.attention import CacheSizedAttention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("avx512", [True, False])
@pytest.mark.parametrize("kind", [linear.Linear, linear.PackedLinear])
def test_linear(kind, avx512, dtype, monkeypatch):
    if kind is linear.PackedLinear and not linear.packing_works(dtype):
        pytest.skip("oneDNN lacks this type here")
    monkeypatch.setattr(linear, "cpu_has", lambda *features: avx512)
    torch.manual_seed(0)
    x, weight, bias, residual = (torch.randn(s) for s in [(9, 40), (24, 40), (24,), (9, 24)])
    layer, plain = kind(weight.to(dtype) / 4, bias.to(dtype)), F.linear(x, weight / 4, bias)
    x, tolerance = x.to(dtype), 1e-5 if dtype == torch.float32 else 0.08
    for result, expected in [
        (layer(x), plain),
        (layer.gelu(x), F.gelu(plain, approximate="tanh")),
        (layer.add_to(residual.to(dtype, copy=True), x), residual + plain),
    ]:
        assert (result - expected).abs().max() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_cache_sized_attention(dtype, tolerance):
    torch.manual_seed(0)
    attention = CacheSizedAttention()
    for tiles, tokens in [(1, 16), (2, 16), (1, 25)]:
        qkv = torch.randn(tiles, tokens, 3, 3, 8).permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(*qkv)
        assert (attention(*qkv.to(dtype)) - expected).abs().max() < tolerance


@pytest.mark.parametrize(("feature", "precision"), [("avx2", "float32"), ("amx_bf16", "bfloat16")])
def test_auto_precision_follows_the_hardware(feature, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert hardware.choose_placement("cpu").precision == precision
