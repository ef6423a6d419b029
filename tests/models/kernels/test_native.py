"""The compiled kernels against the portable ones, at each width that vectors may have."""

import random

import pytest
import torch
import torch.nn.functional as F

from mmbatch.models.families.smolvlm import TileEncoder
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import trials
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.cross_attention import CompiledCrossAttention, CrossAttention
from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.int8 import (
    CompiledInt8Linear,
    FineInt8Linear,
    Int8Linear,
    OnednnInt8Linear,
    block_mixing,
    hadamard,
    has_onednn_int8,
    signs,
)
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native import attention, build
from mmbatch.models.kernels.native.linear import Bfloat16Linear, PanelLinear
from mmbatch.models.kernels.paged import PagedChunk, PagedIndex
from mmbatch.models.kernels.rowwise import CompiledRowwise, Rotation, Rowwise
from mmbatch.models.kernels.selection import passes_check
from tests.support.jobs import assert_matches, chat_of, questions
from tests.support.media import clip, picture
from tests.support.paged import attention_by_definition, random_step

LIBRARY = build.library


@pytest.fixture(params=[4, 8, 16, "own"])
def lanes(request, monkeypatch):
    """With a width given, the bfloat16 instructions are emulated where they are missing."""
    if not build.compiled():  # which raises if a compiler is present and can't build them
        pytest.skip("needs a C compiler")
    library = LIBRARY()
    if request.param != "own":
        library = LIBRARY(f"-DLANES={request.param}", "-DEMULATES_BFLOAT16", "-O1")
        assert library.panel_width() == 2 * request.param
    monkeypatch.setattr(build, "library", lambda: library)
    torch.manual_seed(0)


def results_of(layer, x, residual):
    return [layer(x), layer.gelu(x), layer.gelu(x, exact=True), layer.add_to(residual.clone(), x)]


def test_linear(lanes):
    for rows, inputs, outputs in [(1, 7, 5), (5, 64, 64), (70, 801, 250), (301, 1600, 352)]:
        x, residual, bias = (
            torch.randn(rows, inputs),
            torch.randn(rows, outputs),
            torch.randn(outputs),
        )
        weight = 3 * torch.randn(outputs, inputs) / inputs**0.5
        for given in [(weight, bias), (weight.bfloat16().float(), None)]:
            ours, plain = (results_of(kind(*given), x, residual) for kind in (PanelLinear, Linear))
            torch.testing.assert_close(ours, plain, atol=3e-5, rtol=1e-5)


def test_linear_in_bfloat16(lanes):
    for rows, inputs, outputs in [(1, 2, 5), (5, 64, 64), (70, 802, 250), (200, 1600, 70)]:
        x, residual = (torch.randn(rows, size).bfloat16() for size in (inputs, outputs))
        weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
        for bias in (residual[0], None):
            ours = results_of(Bfloat16Linear(weight, bias), x, residual)
            exact = Linear(weight.float(), None if bias is None else bias.float())
            plain = results_of(exact, x.float(), residual.float())
            torch.testing.assert_close([one.float() for one in ours], plain, atol=1e-3, rtol=2**-8)


@pytest.fixture(params=[CompiledInt8Linear, FineInt8Linear, OnednnInt8Linear, Int8Linear])
def int8_kind(request, lanes):
    if request.param is OnednnInt8Linear and not has_onednn_int8(torch.float32):
        pytest.skip("torch lacks oneDNN's int8 product")
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_is_close_even_with_a_mean_and_an_outlier(int8_kind, dtype):
    for rows, inputs, outputs in [(1, 7, 5), (33, 200, 296), (200, 1700, 70)]:
        x, residual = (torch.randn(rows, size).add_(1).to(dtype) for size in (inputs, outputs))
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        x[rows // 2] = 0
        x[:, 3], weight[:, 3] = 20, 0  # untransformed, this would double the error
        ours, plain = (
            torch.cat(results_of(kind(weight, residual[0]), x, residual)).float()
            for kind in (int8_kind, Linear)
        )
        size = x.float().square().mean().sqrt()
        assert (ours - plain).square().mean().sqrt() < 0.025 * size
        assert (ours - plain).abs().max() < 0.15 * size


@pytest.mark.parametrize("features", [576, 1536])
def test_int8_spreads_an_outlier_beyond_its_block(int8_kind, features):
    """Within its own block alone, it would leave the other blocks few levels."""
    x, weight = torch.randn(40, features), torch.randn(64, features) / features**0.5
    x[:, 70] = 300
    error = int8_kind(weight, None)(x) - x @ weight.T
    assert error.square().mean().sqrt() < 0.023 * x.square().mean().sqrt()


def test_int8_sums_do_not_overflow_where_inputs_equal_weights(int8_kind):
    """That makes each sum as large as it can be. Rows are given as they are once transformed."""
    places = torch.arange(1600)
    rows = [
        places >= 0,
        places < 2,
        places % 4 < 2,
        places % 4 > 1,
        places < 32,
        places < 64,
        places % 64 < 9,
    ]
    rows = torch.stack(rows).float()
    rows = torch.cat([rows, -rows, rows * torch.randn(1600), rows * torch.randn(1600).sign()])
    x = (block_mixing(25).T @ rows.unflatten(1, (-1, 64)) @ hadamard() * signs(25)).flatten(1)
    x /= x.norm(dim=1, keepdim=True)
    torch.testing.assert_close(int8_kind(x, None)(x), x @ x.T, atol=0.02, rtol=0)


def test_an_int8_row_does_not_depend_on_its_neighbours(int8_kind):
    x = torch.randn(50, 1700) * torch.logspace(-3, 3, 50)[:, None]
    layer = int8_kind(torch.randn(70, 1700), None)
    together = layer(x)
    for first, stop in [(0, 1), (3, 5), (20, 27)]:
        torch.testing.assert_close(layer(x[first:stop]), together[first:stop], rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_makes_no_number_of_a_fault(int8_kind, dtype):
    for fault in (torch.nan, torch.inf, -torch.inf):
        x = torch.randn(71, 70).to(dtype)
        x.diagonal().fill_(fault)  # at each place of a row, and not in the last row
        layer = int8_kind(torch.randn(8, 70).to(dtype), None)
        for result in (layer(x), layer.gelu(x)):
            assert result.isfinite().all(1).tolist() == [False] * 70 + [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rowwise_steps(lanes, dtype):
    def results(steps):
        rotated = heads.clone()
        steps.rotate_(rotated[:, :2], rotation)
        return steps.normalise(x, weight, 0.25), steps.gate(x), rotated

    for rows, width, size, rotary in [(1, 2, 2, 2), (9, 602, 64, 64), (40, 1536, 72, 54)]:
        x, weight = (3 * torch.randn(rows, width)).to(dtype), torch.randn(width).to(dtype)
        x[0, 0], x[-1, -1] = -200, 200
        heads = torch.randn(rows, 3, size).to(dtype)
        rotation = Rotation(*torch.randn(2, rows, rotary // 2).to(dtype))
        error = 1e-5 if dtype == torch.float32 else 0.03
        ours, plain = results(CompiledRowwise()), results(Rowwise())
        torch.testing.assert_close(ours, plain, atol=error, rtol=error)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-5), (torch.bfloat16, 0.04)])
def test_tile_attention(lanes, dtype, error):
    for tiles, tokens, heads, size in [(1, 1, 1, 2), (2, 97, 3, 72), (1, 500, 2, 128)]:
        qkv = (2 * torch.randn(tiles, tokens, 3, heads, size)).to(dtype).permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(*qkv.float())
        ours = attention.CompiledEncoderAttention()(*qkv)
        torch.testing.assert_close(ours.float(), expected, atol=error, rtol=0)


def attention_in_int16(qkv):
    return attention.Int16EncoderAttention()(*qkv.permute(2, 0, 3, 1, 4))


def attention_in_floats(qkv):
    return F.scaled_dot_product_attention(*qkv.double().permute(2, 0, 3, 1, 4)).float()


def test_int16_attention(lanes):
    for tiles, tokens, heads, size in [(1, 1, 1, 2), (2, 97, 3, 72), (1, 500, 2, 256)]:
        qkv = 2 * torch.randn(tiles, tokens, 3, heads, size)
        qkv[0, tokens // 2] = 0
        ours, exact = attention_in_int16(qkv), attention_in_floats(qkv)
        torch.testing.assert_close(ours, exact, atol=0.008, rtol=0)


def test_int16_attention_does_not_overflow(lanes):
    """Equal queries, keys and values make each sum as large as it can be."""
    qkv = torch.ones(1, 192, 3, 1, 64)
    qkv[0, 100:, 0] = -1
    qkv[0, -1, 1:] = -1
    torch.testing.assert_close(attention_in_int16(qkv), attention_in_floats(qkv), atol=1e-3, rtol=0)


def test_int16_attention_keeps_many_faint_keys_beside_a_strong_one(lanes):
    """Each has a 20,000th of its weight, which alone would be rounded to nothing."""
    qkv = torch.zeros(1, 2000, 3, 1, 4)
    qkv[0, :, 0, 0, 0] = 1
    qkv[0, 0, 1, 0, 0] = 20
    qkv[0, 1:, 2] = 1
    torch.testing.assert_close(attention_in_int16(qkv), attention_in_floats(qkv), atol=0, rtol=0.06)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 1, 2], ids=["query", "key", "value"])
def test_int16_attention_makes_no_number_of_a_fault(lanes, fault, place):
    qkv = torch.randn(1, 200, 3, 1, 64)
    qkv[0, 101, place, 0, 5] = fault
    assert not attention_in_int16(qkv)[0, 0, 101].isfinite().all()


@pytest.mark.parametrize("head_size", [16, 32, 64, 72, 80, 128, 256])
def test_int16_attention_passes_its_check(lanes, head_size):
    kernels = (attention.Int16EncoderAttention, EncoderAttention)
    placement = Placement(torch.device("cpu"), torch.float32, int8=True)
    assert passes_check.__wrapped__(trials.encoder_attention, *kernels, placement, (head_size,))


def test_the_portable_paged_attention_meets_the_definition():
    torch.manual_seed(0)
    for seed in range(20):
        cache, index, inputs = random_step(random.Random(seed), 16, (4, 2, 8), torch.float32, 10)
        ours = GatheredAttention(cache, index)(*inputs)
        expected = attention_by_definition(cache, index, inputs[1], inputs[3])
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)


def test_paged_attention(lanes):
    for seed in range(40):
        rng = random.Random(seed)
        block_tokens, dtype = rng.choice([1, 16, 48]), rng.choice([torch.float32, torch.bfloat16])
        shape = rng.choice([(9, 3, 64), (2, 2, 128), (8, 1, 12), (2, 1, 256)])
        cache, index, inputs = random_step(rng, block_tokens, shape, dtype)
        ours, plain = (
            k(cache, index)(*inputs) for k in (attention.CompiledAttention, GatheredAttention)
        )
        torch.testing.assert_close(
            ours, plain, rtol=0, atol=3e-5 if dtype == torch.float32 else 0.07
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_attention(lanes, dtype):
    for windows, tokens, positions, heads, width in [(1, 1, 3, 2, 64), (3, 2, 531, 4, 192)]:
        key, value = (torch.randn(2, heads, width // heads, width) / width**0.5).to(dtype)
        bias = torch.randn(width).to(dtype)
        queries = (3 * torch.randn(windows * tokens, width)).to(dtype)
        encodings = torch.randn(windows, positions, width).to(dtype)
        keys, values = (encodings.float().unsqueeze(1) @ one.float().mT for one in (key, value))
        by_head = queries.float().view(windows, tokens, heads, -1).transpose(1, 2)
        heard = F.scaled_dot_product_attention(by_head, keys, values)
        expected = heard.transpose(1, 2).reshape(queries.shape) + bias
        error = 3e-5 if dtype == torch.float32 else 0.07
        for kind in (CompiledCrossAttention, CrossAttention):
            attend = kind(key, value, bias)
            ours = attend(queries, encodings).float()
            torch.testing.assert_close(ours, expected, rtol=0, atol=error)
            faulty = encodings.clone()
            faulty[0, -1, 0] = torch.nan
            is_sound = attend(queries, faulty).isfinite().all(1).tolist()
            assert is_sound == [False] * tokens + [True] * (len(queries) - tokens)


def test_a_shared_prefix_is_read_once():
    """A system prompt under two photos, each with three rows."""
    tables = [[0, 1, 2 + 2 * (n % 2), 3 + 2 * (n % 2), 6 + n] for n in range(6)]
    index = PagedIndex([PagedChunk(table, 70, 71) for table in tables], {}, 16)
    levels = attention._levels(index, 3, index.positions)
    read = [[(len(one.rows), one.start, one.stop) for one in level] for level in levels]
    assert read == [[(6, 0, 32)], [(3, 32, 64)] * 2, [(1, 64, 71)] * 6]


@pytest.mark.parametrize(("compiler", "warns"), [("no-such-compiler", False), ("false", True)])
def test_runs_work_without_a_compiler(jobs, compiler, warns, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert LIBRARY.__wrapped__() is None
    assert ("compiled kernels can't be used" in caplog.text) == warns
    monkeypatch.setattr(build, "library", lambda: None)
    rows = questions(2, 2)
    result = jobs.run(rows)
    assert_matches(result, jobs.model, [chat_of(row["image"], row["question"]) for row in rows])
    assert jobs.run(rows, precision="int8").report["rows_failed"] == 0


def test_equal_tiles_are_encoded_once(jobs, monkeypatch):
    groups, encode = [], TileEncoder._encode
    monkeypatch.setattr(TileEncoder, "_encode", lambda s, g: groups.append(g) or encode(s, g))
    still = [clip([picture(0)] * 5 + [picture(n)], range(6)) for n in range(1, 5)]
    assert jobs.run([{"a": one} for one in still], prompt="{a}").report["media_encoded"] == 4
    assert len(groups) == 5
