"""The packed vision encoders against transformers' modules, and their GPU path on stand-ins."""

import dataclasses
import functools
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import varlen

from mmbatch.models import hardware
from mmbatch.models.families import qwen_vl, smolvlm
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import candidates, segments, selection
from mmbatch.models.kernels.attention import CacheSizedAttention, EncoderAttention
from mmbatch.models.nn import packs, qwen_vision
from mmbatch.models.nn.weights import Weights
from tests.support import tiny
from tests.support.encoders import (
    PACKED,
    QWEN,
    embeddings,
    family_of,
    largest_error,
    media_for,
    phi4_embeddings,
    plain_embeddings,
    processed,
    qwen_embeddings,
    video,
)
from tests.support.fake_gpu import fake_gpu
from tests.support.jobs import TOLERANCE, reference
from tests.support.media import melody, photo, picture

CPU = Placement(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def case(checkpoint):
    """A family by its name, with its items and transformers' embeddings of them."""

    @functools.cache
    def build(name):
        family, media = family_of(checkpoint(name)), media_for(name)
        return family, processed(family, media), plain_embeddings(checkpoint(name), media)

    return build


def encode(family, items, placement=CPU):
    return embeddings(family.load_encoder(placement, "image"), items)


def plain_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
    """`varlen_attn` as its documentation defines it, with only what torch 2.11 takes."""
    assert (cu_seq_q.dtype, cu_seq_k.dtype) == (torch.int32, torch.int32)
    assert (cu_seq_q[-1], cu_seq_k[-1]) == (len(query), len(key))
    assert {x.stride(-1) for x in (query, key, value)} == {1}
    assert cu_seq_q.diff().max() <= max_q <= min(window_size)
    assert cu_seq_k.diff().max() <= max_k <= min(window_size)
    results = []
    for asking, seen in zip(pairwise(cu_seq_q), pairwise(cu_seq_k), strict=True):
        parts = query[slice(*asking)], key[slice(*seen)], value[slice(*seen)]
        attended = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in parts))
        results.append(attended.transpose(0, 1))
    return torch.cat(results)


@pytest.fixture
def varlen_runs(monkeypatch):
    runs_on = candidates.Candidate.runs_on
    monkeypatch.setattr(
        candidates.Candidate, "runs_on", lambda one, at: one is segments.VARLEN or runs_on(one, at)
    )
    monkeypatch.setattr(packs, "CPU_PATCHES", packs.GPU_PATCHES)
    selection.passes_check.cache_clear()
    selection.forget_kernels_in_use()
    yield
    selection.passes_check.cache_clear()  # the verdicts were on stand-ins


@pytest.fixture
def varlen_calls(varlen_runs, monkeypatch):
    calls = []
    monkeypatch.setattr(
        varlen, "varlen_attn", lambda *a, **k: calls.append(1) or plain_varlen(*a, **k)
    )
    return calls


@pytest.mark.parametrize(
    ("kernel_set", "most_patches"),
    [("fast", 1), ("fast", 2048), ("portable", 16_384)],
    indirect=["kernel_set"],
)
@pytest.mark.parametrize("name", PACKED)
def test_embeddings_equal_transformers(case, name, most_patches, kernel_set, monkeypatch):
    family, items, expected = case(name)
    monkeypatch.setattr(packs, "CPU_PATCHES", most_patches)
    assert largest_error(encode(family, items), expected) < TOLERANCE


@pytest.mark.parametrize(("name", "layers"), [*((name, 3) for name in QWEN), ("phi4", 2)])
def test_varlen_makes_one_call_a_layer(case, name, layers, varlen_calls, no_fallback):
    """Phi-4's one layer runs on the overviews, and then on the crops."""
    family, items, expected = case(name)
    encoder = family.load_encoder(CPU, "image")
    assert selection.kernels_in_use()["segment_attention"] == ["varlen"]
    for count in (1, len(items)):
        varlen_calls.clear()
        assert largest_error(embeddings(encoder, items[:count]), expected[:count]) < TOLERANCE
        assert len(varlen_calls) == layers


def test_the_portable_kernel_makes_one_call_for_each_length(case, monkeypatch):
    family, calls, in_tiles = case("qwen2_5_vl")[0], [], EncoderAttention.in_tiles
    encoder = family.load_encoder(CPU, "image")
    monkeypatch.setattr(EncoderAttention, "in_tiles", lambda *a: calls.append(1) or in_tiles(*a))
    for media in ([picture(0, (48, 48))], [picture(n, (112, 80)) for n in range(9)]):
        calls.clear()
        embeddings(encoder, processed(family, media))
        assert len(calls) == 2 * 3 + 1  # two layers on windows of three sizes, one on frames


def absent(*arguments, **options):
    raise RuntimeError("no kernel for this GPU")


@pytest.mark.parametrize("faulty", [absent, lambda *a, **k: plain_varlen(*a, **k).roll(1, 0)])
def test_a_faulty_varlen_is_passed_over(case, faulty, varlen_runs, monkeypatch, caplog):
    monkeypatch.setattr(varlen, "varlen_attn", faulty)
    family, items, expected = case("qwen2_5_vl")
    assert largest_error(encode(family, items), expected) < TOLERANCE
    assert caplog.text.count("VarlenAttention failed its check") == 1
    assert selection.kernels_in_use()["segment_attention"] == ["grouped"]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", PACKED)
def test_a_neighbour_changes_nothing_even_as_nan(case, name, int8):
    family, (first, second, third, *_), _ = case(name)
    encoder = family.load_encoder(dataclasses.replace(CPU, int8=int8), "image")
    arrays = first.arrays | {"scaling": first.arrays["scaling"] * np.nan}
    faulty = dataclasses.replace(first, arrays=arrays)
    beside_faulty = embeddings(encoder, [second, faulty, third])
    beside_sound = embeddings(encoder, [second, first, third])
    assert beside_faulty[1].isnan().any()
    assert largest_error(beside_faulty[::2], beside_sound[::2]) == 0


def test_packs_are_bounded_and_split_a_video(case, monkeypatch):
    family, sizes, call = case("qwen2_vl")[0], [], qwen_vision.Qwen2Vision.__call__

    def watched(self, frames):
        sizes.append(sum(frame.patches for frame in frames))
        return call(self, frames)

    monkeypatch.setattr(qwen_vision.Qwen2Vision, "__call__", watched)
    monkeypatch.setattr(packs, "CPU_PATCHES", 100)
    encode(family, processed(family, [video(0, 6), picture(0), picture(0, (128, 128))]))
    assert sizes == [96, 96, 256]


def test_an_item_that_runs_out_of_memory_fails_alone(jobs, checkpoint, monkeypatch):
    call = qwen_vision.Qwen2Vision.__call__

    def short_of_memory(self, frames):
        if sum(frame.patches for frame in frames) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(self, frames)

    monkeypatch.setattr(qwen_vision.Qwen2Vision, "__call__", short_of_memory)
    rows = [{"a": photo(n, (128, 128) if n == 2 else (64, 48))} for n in range(6)]
    errors = jobs.run(rows, model=checkpoint("qwen2_vl"), prompt="{a}").column("error")
    assert "out of memory" in errors.pop(2)
    assert errors == [None] * 5


@pytest.mark.parametrize(
    ("config_name", "settings"),
    [
        ("Qwen2VL", {"embed_dim": 48, "hidden_act": "gelu"}),
        ("Qwen2_5_VL", {"intermediate_size": 45, "window_size": 48, "fullatt_block_indexes": [2]}),
        ("Qwen2_5_VL", {"hidden_act": "relu"}),
        ("Qwen3VL", {"deepstack_visual_indexes": []}),
        ("Qwen3VLMoe", {"deepstack_visual_indexes": [2, 0]}),
        ("Qwen3_5", {}),
        ("Qwen3_5Moe", {"deepstack_visual_indexes": [1]}),
    ],
)
def test_other_configurations(case, config_name, settings, tmp_path, no_fallback):
    shape = {"depth": 3, "num_heads": 2, "patch_size": 8, "hidden_size": 40}
    shape |= {"intermediate_size": 48, "out_hidden_size": 24, "num_position_embeddings": 49}
    config = getattr(transformers, f"{config_name}VisionConfig")(**shape | settings)
    plain_name, ours = {
        "Qwen2VL": ("Qwen2VisionTransformerPretrainedModel", qwen_vision.Qwen2Vision),
        "Qwen2_5_VL": ("Qwen2_5_VisionTransformerPretrainedModel", qwen_vision.Qwen25Vision),
    }.get(config_name, (f"{config_name}VisionModel", qwen_vision.Qwen3Vision))
    module = config.__module__.replace("configuration", "modeling")
    plain = getattr(pytest.importorskip(module), plain_name)(config).eval()
    tiny.save_sensitive(plain, tmp_path)
    family, items, _ = case("qwen3_vl")
    encoder = functools.partial(qwen_vl._encode, ours(config, Weights(tmp_path, CPU)), CPU, 2)
    expected = [qwen_embeddings(plain, family, one) for one in media_for("qwen3_vl")]
    assert largest_error(embeddings(encoder, items), expected) < TOLERANCE


def test_phi4_sees_all_of_an_image_that_needs_no_padding(checkpoint):
    """There, transformers is right only with its eager attention."""
    folder, square = checkpoint("phi4"), picture(0, (100, 100))
    family = family_of(folder)
    eager = transformers.Phi4MultimodalModel.from_pretrained(folder, attn_implementation="eager")
    expected = [phi4_embeddings(eager, family.processor.image_processor, square)]
    assert largest_error(encode(family, processed(family, [square])), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"dynamic_hd": 6}, (900, 500)),
        ({"dynamic_hd": 4}, (4200, 300)),
        ({"image_mean": [0.1, 0.5, 0.7], "do_rescale": False}, (500, 100)),
    ],
)
def test_phi4_with_other_settings(checkpoint, settings, size):
    folder = checkpoint("phi4")
    family = type(family_of(folder))(folder, {"image_std": [90.0, 70.0, 80.0]} | settings)
    media = [picture(0, size)]
    image_processor = functools.partial(
        family.processor.image_processor, **family.settings["image"]
    )
    expected = [phi4_embeddings(reference(folder).model, image_processor, one) for one in media]
    items = processed(family, media)
    assert {item.arrays["pixels"].dtype.name for item in items} == {"uint8"}
    assert largest_error(encode(family, items), expected) < TOLERANCE


def test_images_and_videos_keep_their_own_normalisation(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")
    family, media = family_of(folder), [picture(0), video(0, 2), picture(1)]
    family.processor.video_processor.image_mean = (0.1, 0.2, 0.9)
    expected = plain_embeddings(folder, media)
    assert largest_error(encode(family, processed(family, media)), expected) < TOLERANCE


@pytest.mark.parametrize("name", PACKED)
def test_bfloat16_rounds_about_as_transformers_does(case, checkpoint, name, no_fallback):
    family, items, exact = case(name)
    ours = encode(family, items[:4], Placement(CPU.device, torch.bfloat16))
    theirs = plain_embeddings(checkpoint(name), media_for(name)[:4], "bfloat16")
    errors = [(torch.cat(one) - torch.cat(exact[:4])).norm() for one in (ours, theirs)]
    assert errors[0] < 1.3 * errors[1]


def test_a_large_frame_takes_no_square_buffer():
    attention = CacheSizedAttention()
    attention(*torch.zeros(3, 1, 1, 2100, 8))
    assert attention._scores.numel() == 0


def test_tiles_are_hashed_before_they_reach_the_encoder(checkpoint, monkeypatch):
    family = family_of(checkpoint("smolvlm"))
    items = processed(family, [picture(0)])
    monkeypatch.setattr(smolvlm, "blake3", absent)
    assert len(encode(family, items)[0]) == items[0].units


def test_choosing_a_gpu_keeps_attention_off_cudnn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert hardware.choose_placement().device.type == "cuda"
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch was built without CUDA")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", [*PACKED, "smolvlm", "whisper"])
def test_no_tensor_is_left_behind_and_no_layer_waits(checkpoint, name, dtype, monkeypatch):
    family = family_of(checkpoint(name))
    if name == "whisper":
        items = [family.process("audio", melody(seed, 2 * seed)) for seed in (1, 2)]
    else:
        items = processed(family, media_for(name)[:4])
    shapes = [one.shape for one in encode(family, items)]
    placement = fake_gpu(monkeypatch, checkpoint(name), dtype)
    is_half = dtype == torch.bfloat16
    kernel = segments.VarlenAttention if is_half else segments.GroupedAttention
    monkeypatch.setattr(segments, "choose", lambda *arguments: kernel)
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoded = encode(family, items, placement)
    assert [one.shape for one in encoded] == shapes
    assert {(one.device, one.dtype) for one in encoded} == {(placement.device, dtype)}
