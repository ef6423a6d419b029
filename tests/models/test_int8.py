"""Whole runs in `int8`, which quantises the encoder, and `int8-full`, which adds the decoder."""

import pytest
import torch

from mmbatch import JobError
from tests.support.media import melody, photo, wav

TEXT = [{"a": "Is there a cat in the image?"}]


def distance(exact, rough):
    first, second = (one.first_logits(0).nan_to_num(neginf=0) for one in (exact, rough))
    return float((first - second).norm() / first.norm())


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "phi4", "whisper"])
def test_both_stay_close_and_share_store_keys_of_their_own(jobs, checkpoint, name, no_fallback):
    rows = [{"a": wav(melody(0)) if name == "whisper" else photo(0)}]
    settings = {"model": checkpoint(name), "prompt": "{a}", "max_tokens": 1}
    exact, encoder, full = (
        jobs.run(rows, precision=one, **settings) for one in ("auto", "int8", "int8-full")
    )
    assert (encoder.report["precision"], encoder.report["media_encoded"]) == ("int8", 1)
    assert (full.report["precision"], full.report["media_encoded"]) == ("int8-full", 0)
    assert 1e-5 < distance(exact, encoder) < 0.2
    assert 1e-4 < distance(encoder, full) < 0.4  # the tiny decoders amplify rounding


def test_int8_leaves_the_decoder_alone(jobs):
    exact, rough = (jobs.run(TEXT, prompt="{a}", precision=one) for one in ("auto", "int8"))
    assert torch.equal(torch.stack(exact.trace(0).logits), torch.stack(rough.trace(0).logits))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_int8_full_serves_text_models(jobs, checkpoint, name, kernel_set):
    settings = {"model": checkpoint(name), "prompt": "{a}", "max_tokens": 1}
    exact, rough = (jobs.run(TEXT, precision=one, **settings) for one in ("auto", "int8-full"))
    assert 1e-4 < distance(exact, rough) < 0.2
    with pytest.raises(JobError, match="Use precision int8-full"):
        jobs.run(TEXT, precision="int8", **settings)


def test_int8_full_leaves_no_layer_of_a_dense_decoder_in_floats(jobs, checkpoint):
    result = jobs.run(TEXT, model=checkpoint("llama"), prompt="{a}", precision="int8-full")
    assert [name for name in result.report["kernels"] if "linear" in name] == ["linear_int8"]
