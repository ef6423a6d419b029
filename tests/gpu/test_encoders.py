"""The encoders, and Whisper's graphs, on a real GPU."""

import pytest
import torch

from mmbatch.models.hardware import choose_placement
from mmbatch.models.kernels import segments, selection
from mmbatch.pipeline.engine.speech_graphs import SpeechGraphs
from tests.support.encoders import (
    PACKED,
    embeddings,
    family_of,
    media_for,
    plain_embeddings,
    processed,
)
from tests.support.media import melody, wav

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("no_fallback"),
]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("head_size", [64, 72, 80])
def test_varlen_takes_the_published_head_sizes(precision, head_size):
    attention_over = segments.make_segment_attention(choose_placement("cuda", precision), head_size)
    assert attention_over.func is segments.VarlenAttention


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-3), ("float16", 0.02), ("auto", 0.1), ("int8", 0.2)]
)
@pytest.mark.parametrize("name", PACKED)
def test_packed_embeddings_equal_transformers(checkpoint, name, precision, tolerance):
    family, media = family_of(checkpoint(name)), media_for(name)
    selection.forget_kernels_in_use()
    encoder = family.load_encoder(choose_placement("cuda", precision), "image")
    kernel = "grouped" if precision == "float32" else "varlen"
    assert selection.kernels_in_use()["segment_attention"] == [kernel]
    encoded = embeddings(encoder, processed(family, media))
    for ours, exact in zip(encoded, plain_embeddings(checkpoint(name), media), strict=True):
        assert (ours.float().cpu() - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("name", [*PACKED, "smolvlm", "whisper"])
def test_an_encoder_neither_waits_nor_calls_cudnn(checkpoint, name):
    family = family_of(checkpoint(name))
    if name == "whisper":
        items = [family.process("audio", melody(seed, 2 * seed)) for seed in (1, 2)]
    else:
        items = processed(family, media_for(name))
    encoder = family.load_encoder(choose_placement("cuda"), items[0].modality)
    embeddings(encoder, items[:1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            embeddings(encoder, items)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not [event.name for event in profile.events() if "cudnn" in event.name]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("float16", 0.05)])
@torch.inference_mode()
def test_whispers_graphs_equal_its_eager_steps(checkpoint, precision, tolerance):
    family, placement = family_of(checkpoint("whisper")), choose_placement("cuda", precision)
    decoder = family.load_decoder(placement)
    windows = torch.randn(5, 150, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for steps in (decoder, SpeechGraphs(decoder, 8)):
        steps.begin(windows.to(placement.dtype), [family.start_tokens] * 5)
        logits = []
        for kept in [[0, 1, 2, 3, 4]] * 3 + [[1, 3, 4], [0, 1, 2], [1, 2], [0, 1], [1], [0]]:
            logits.append(steps.advance(kept, [10 + place for place in kept]))
        results.append(torch.cat(logits).float().nan_to_num(neginf=0))
    assert (results[1] - results[0]).norm() < tolerance * results[0].norm()


def test_whisper_transcribes_under_graphs(jobs, checkpoint):
    rows = [{"a": wav(melody(seed, 0.9 * seed))} for seed in range(1, 7)]
    settings = {"model": checkpoint("whisper"), "prompt": "{a}", "max_tokens": 12}
    on_cpu = jobs.run(rows, **settings)
    on_gpu = jobs.run(rows, device="cuda", store=jobs.folder / "other", **settings)
    assert on_gpu.column("response") == on_cpu.column("response")
    assert on_gpu.report["kernels"]["decode_step"] == ["cuda_graphs"]
