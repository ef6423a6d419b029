import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmbatch import JobError
from mmbatch.models.nn.decoder import Decoder
from tests.pipeline.answers.test_choices import expected_scores
from tests.support.jobs import SYSTEM, assert_matches, chat_of, questions

pytestmark = pytest.mark.usefixtures("no_fallback")
TEXTS = ["Is there a cat?", "Is there a car?", "Describe this. " * 30]
ROWS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize("engine", [{}, {"prefix_cache": False, "batch_tokens": 16}])
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"]
)
def test_logits(jobs, checkpoint, family, engine, kernel_set):
    result = jobs.run(ROWS, model=checkpoint(family), prompt="{text}", system=SYSTEM, engine=engine)
    assert_matches(result, checkpoint(family), [chat_of(text, system=SYSTEM) for text in TEXTS])


@pytest.mark.parametrize(("trained_in", "held_in"), [("bfloat16",) * 2, ("float16", "float32")])
def test_embeddings_are_held_in_half_the_memory_where_that_is_exact(
    jobs, checkpoint, tmp_path, monkeypatch, trained_in, held_in
):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    rounded = {name: one.to(getattr(torch, trained_in)).float() for name, one in tensors.items()}
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    tables, call = set(), Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda s, batch: tables.add(s._embeddings.dtype) or call(s, batch)
    )
    result = jobs.run(ROWS, model=folder, prompt="{text}")
    assert_matches(result, folder, [chat_of(text) for text in TEXTS])
    assert tables == {getattr(torch, held_in)}


def test_media_is_refused_with_what_is_supported(jobs, checkpoint):
    with pytest.raises(
        JobError, match=r"'image' holds image.*\nSupported: .*Qwen3-VL \(image, video\)"
    ):
        jobs.run(questions(), model=checkpoint("llama"))


def changed(checkpoint, folder, **keys):
    shutil.copytree(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


WINDOW = {"use_sliding_window": True, "sliding_window": 20}
BY_LAYER = {**WINDOW, "layer_types": ["full_attention", "sliding_attention"] * 2}


@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen2", BY_LAYER), ("qwen3_moe", {**WINDOW, "norm_topk_prob": True}), ("llama", WINDOW)],
)
def test_logits_beyond_a_sliding_window(jobs, checkpoint, tmp_path, family, keys, kernel_set):
    """Llama has no windows, whatever its configuration says."""
    model = changed(checkpoint(family), tmp_path / "m", **keys)
    result = jobs.run(
        ROWS, model=model, prompt="{text}", system=SYSTEM, engine={"batch_tokens": 50}
    )
    assert_matches(result, model, [chat_of(text, system=SYSTEM) for text in TEXTS])


def test_choices_beyond_a_sliding_window(jobs, checkpoint, tmp_path, kernel_set):
    model = changed(checkpoint("qwen2"), tmp_path / "m", **BY_LAYER)
    choices = ["cat in the image", "cat in this video", "car", "no"]
    row = jobs.run(ROWS[2:], model=model, prompt="{text}", choices=choices).rows[0]
    expected = expected_scores(model, chat_of(TEXTS[2]), choices)
    assert row["response_scores"] == pytest.approx(expected, rel=2e-4, abs=0)
