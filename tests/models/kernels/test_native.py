"""The compiled kernels against the portable ones, at each width that vectors may have."""

import random

import pytest
import torch
import torch.nn.functional as F

from mmbatch.models.families.smolvlm import TileEncoder
from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.int8 import FusedInt8Linear, Int8Linear, has_onednn_int8
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native import attention, build
from mmbatch.models.kernels.native.linear import PanelLinear
from mmbatch.models.kernels.paged import PagedChunk, PagedIndex
from mmbatch.models.kernels.rowwise import CompiledRowwise, Rotation, Rowwise
from tests.support.jobs import assert_matches, chat_of, questions
from tests.support.media import clip, melody, photo, picture, wav
from tests.support.paged import attention_by_definition, random_step

LIBRARY = build.library


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    if not build.compiled():  # which raises if a compiler is present and can't build them
        pytest.skip("needs a C compiler")
    own = LIBRARY().panel_width() == 2 * request.param
    library = LIBRARY() if own else LIBRARY(f"-DLANES={request.param}", "-O1")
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8(lanes, dtype):
    if not has_onednn_int8(dtype):
        pytest.skip("torch lacks oneDNN's int8 product")
    for rows, inputs, outputs in [(1, 8, 8), (33, 200, 296)]:
        x, residual = (torch.randn(rows, size).add_(1).to(dtype) for size in (inputs, outputs))
        x[rows // 2] = 2  # a row with no range
        given = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), residual[0]
        fused, portable, plain = (
            results_of(kind(*given), x, residual) for kind in (FusedInt8Linear, Int8Linear, Linear)
        )
        torch.testing.assert_close(
            fused, portable, atol=0.01 if dtype == torch.float32 else 0.07, rtol=0.01
        )
        torch.testing.assert_close(fused, plain, atol=0.12, rtol=0.02)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_makes_no_number_of_a_fault(lanes, dtype, fault):
    if not has_onednn_int8(dtype):
        pytest.skip("torch lacks oneDNN's int8 product")
    x = torch.randn(41, 40).to(dtype)
    x.diagonal().fill_(fault)  # at each place of a row, and not in the last row
    for kind in (FusedInt8Linear, Int8Linear):
        layer = kind(torch.randn(8, 40).to(dtype), None)
        for result in (layer(x), layer.gelu(x)):
            assert result.isfinite().all(1).tolist() == [False] * 40 + [True]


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


def test_tile_attention(lanes):
    for tiles, tokens, heads, size in [(1, 1, 1, 2), (2, 97, 3, 72), (1, 500, 2, 128)]:
        qkv = (2 * torch.randn(tiles, tokens, 3, heads, size)).permute(2, 0, 3, 1, 4)
        expected = F.scaled_dot_product_attention(*qkv)
        torch.testing.assert_close(
            attention.CompiledEncoderAttention()(*qkv), expected, atol=3e-5, rtol=0
        )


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


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "phi4", "whisper"])
def test_int8_stays_close_and_has_store_keys_of_its_own(jobs, checkpoint, name, no_fallback):
    rows = [{"a": wav(melody(0)) if name == "whisper" else photo(0)}]
    settings = {"model": checkpoint(name), "prompt": "{a}", "max_tokens": 1}
    exact, rough = (jobs.run(rows, precision=one, **settings) for one in ("auto", "int8"))
    assert (rough.report["precision"], rough.report["media_encoded"]) == ("int8", 1)
    first, second = (one.first_logits(0).nan_to_num(neginf=0) for one in (exact, rough))
    assert 1e-5 < (first - second).norm() / first.norm() < 0.2


def test_equal_tiles_are_encoded_once(jobs, monkeypatch):
    groups, encode = [], TileEncoder._encode
    monkeypatch.setattr(TileEncoder, "_encode", lambda s, g: groups.append(g) or encode(s, g))
    still = [clip([picture(0)] * 5 + [picture(n)], range(6)) for n in range(1, 5)]
    assert jobs.run([{"a": one} for one in still], prompt="{a}").report["media_encoded"] == 4
    assert len(groups) == 5
