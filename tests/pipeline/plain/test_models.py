"""Models of every kind give the tokens and logits of transformers' own `generate`."""

import functools
import io
import json
import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch
import transformers
from PIL import Image

from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError
from mmbatch.models.families import family_entry
from mmbatch.models.families.plain_types import plain_type
from mmbatch.models.families.reference import PlainReference
from mmbatch.pipeline.media.decode import decode
from mmbatch.pipeline.plain.runner import Runner
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings
from tests.support.jobs import TOLERANCE, chat_of, questions
from tests.support.media import melody, movie, photo, wav

DECODING = Decoding(ImageSettings(), VideoSettings(frames=3), Limits())


@functools.cache
def loaded(model):
    folder = find_checkpoint(str(model)).folder
    auto_class = plain_type(json.loads((folder / "config.json").read_bytes())).auto_class
    plain = getattr(transformers, auto_class).from_pretrained(folder, dtype=torch.float32)
    return plain, transformers.AutoProcessor.from_pretrained(folder)


def inputs_of(model, *parts):
    plain, processor = loaded(model)
    chat = chat_of(*parts)
    if any(part["type"] == "video" for part in chat[0]["content"]):  # with our choice of frames
        return PlainReference(plain, processor, {}, {}).inputs(chat)
    if not processor.chat_template:
        return processor(*parts, return_tensors="pt")
    return processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def assert_as_generate(result, model, inputs_by_row):
    plain, _ = loaded(model)
    assert result.report["backend"] == "transformers"
    assert result.column("error") == [None] * len(inputs_by_row)
    for index, inputs in enumerate(inputs_by_row):
        trace = result.trace(index)
        expected = plain.generate(
            **inputs, max_new_tokens=5, return_dict_in_generate=True, output_logits=True
        )
        if "input_ids" in inputs:
            assert trace.prompt == inputs["input_ids"][0].tolist()
        assert trace.output == expected.sequences[0, -len(expected.logits) :].tolist()
        ours = torch.stack(trace.logits)
        is_free = ours.isfinite().all(1)  # of a forced token
        error = (ours - torch.cat(expected.logits))[is_free].abs().max()
        assert error < TOLERANCE * max(1, ours[is_free].abs().max() / 20)


@pytest.fixture
def batches(monkeypatch):
    """The lengths of the rows of each batch."""
    lengths, start = [], Runner.start

    def recording(self, rows):
        lengths.append([row.length for row in rows])
        return start(self, rows)

    monkeypatch.setattr(Runner, "start", recording)
    return lengths


@pytest.mark.parametrize(
    ("name", "most_rows"),
    [*product(["gemma3", "llava", "internvl"], [1, 16]), ("qwen2_5_vl", 16), ("qwen3_vl", 16)],
)
def test_images(jobs, plain_checkpoint, batches, name, most_rows):
    model = plain_checkpoint(name)
    rows = questions(2, 3)
    result = jobs.run(
        rows, model=model, backend="transformers", engine={"max_sequences": most_rows}
    )
    assert_as_generate(result, model, [inputs_of(model, *row.values()) for row in rows])
    assert len(batches[-1]) == min(most_rows, 6)
    assert len(set(batches[-1])) == min(most_rows, 3)
    # Qwen3-VL's encoder also feeds deeper layers, so the proof fails, and it gets pixels.
    assert result.report["media_encoded"] == (0 if name == "qwen3_vl" else 2)


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_rows_with_none_one_and_two_images_share_a_batch(jobs, plain_checkpoint, batches, name):
    model = plain_checkpoint(name)
    images = [[photo(0, (32, 32)), photo(1, (16, 32))], [photo(1, (16, 32))], []]
    rows = [{"images": own, "question": "Compare them."} for own in images]
    result = jobs.run(rows, model=model, backend="transformers", prompt="{images}{question}")
    assert_as_generate(result, model, [inputs_of(model, *own, "Compare them.") for own in images])
    assert len(batches[-1]) == 3


@pytest.mark.parametrize("name", ["internvl", "qwen2_5_vl", "qwen3_vl"])
def test_video(jobs, plain_checkpoint, name):
    model = plain_checkpoint(name)
    rows = [{"video": movie(0), "q": "What moves?"}, {"video": movie(1), "q": "Describe this."}]
    result = jobs.run(
        rows, model=model, backend="transformers", prompt="{video}{q}", video={"frames": 3}
    )
    inputs = [inputs_of(model, decode("video", row["video"], DECODING), row["q"]) for row in rows]
    assert_as_generate(result, model, inputs)
    assert result.report["media_encoded"] == (0 if name == "qwen3_vl" else 2)


def test_audio(jobs, plain_checkpoint):
    model = plain_checkpoint("qwen2_audio")
    rows = [{"audio": wav(melody(seed, 1 + seed / 4)), "q": "What is it?"} for seed in range(3)]
    result = jobs.run(rows, model=model, prompt="{audio}{q}", backend="transformers")
    inputs = [inputs_of(model, decode("audio", row["audio"], DECODING), row["q"]) for row in rows]
    assert_as_generate(result, model, inputs)
    assert result.report["media_encoded"] == 3


def test_a_recording_that_the_processor_would_cut_fails(jobs, plain_checkpoint):
    rows = [{"audio": wav(melody(0, seconds))} for seconds in (2, 2.5)]
    result = jobs.run(rows, model=plain_checkpoint("qwen2_audio"), prompt="{audio}What?")
    fits, cut = result.column("error")
    assert fits is None
    assert "lasts 2.5 s, and the model's processor would drop all after 2 s" in cut


@pytest.mark.parametrize("name", ["bart", "distilbert/distilgpt2"])
def test_text_without_a_template(jobs, plain_checkpoint, name):
    model = name if "/" in name else plain_checkpoint(name)
    texts = ["The capital of France is", "One, two,", "You check photos. Describe this image"]
    rows = [{"text": text} for text in texts]
    result = jobs.run(rows, model=model, prompt="{text}", backend="transformers")
    assert_as_generate(result, model, [inputs_of(model, text) for text in texts])


def test_a_model_that_takes_only_an_image(jobs, plain_checkpoint):
    model = plain_checkpoint("trocr")
    rows = questions(2, 1)
    images = [Image.open(io.BytesIO(row["image"])) for row in rows]
    inputs = [loaded(model)[1](images=image, return_tensors="pt") for image in images]
    assert_as_generate(jobs.run(rows, model=model, prompt="{image}"), model, inputs)
    assert "takes no text" in jobs.run(rows, model=model).column("error")[0]


@pytest.mark.parametrize(
    ("config", "modalities"),
    [
        ({"model_type": "gpt2"}, ()),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, ()),
        ({"model_type": "gemma3"}, ("image",)),
        ({"model_type": "gemma3n", "audio_config": {"hidden_size": 8}}, ("image", "audio")),
        ({"model_type": "internvl"}, ("image", "video")),
        ({"model_type": "glm4v", "video_token_id": 9}, ("image", "video")),
        ({"model_type": "voxtral"}, ("audio",)),
    ],
)
def test_modalities(config, modalities):
    entry = family_entry(config)
    assert entry.modalities == modalities
    assert entry.is_generic


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "internvl_chat", "auto_map": {"AutoModel": "a.B"}}, "need remote code"),
        ({"model_type": "unheard_of"}, "does not know them"),
        ({"model_type": "vit"}, "generate no text"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "as BertForMaskedLM"),
    ],
)
def test_refused_types(config, message):
    with pytest.raises(JobError, match=message):
        family_entry(config)


def test_the_driver_needs_no_torch_to_know_a_type():
    code = (
        "import sys; from mmbatch.models.families import family_entry;"
        "family_entry({'model_type': 'llava'}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def edited(model, folder, **changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_a_checkpoints_own_code_does_not_run(jobs, plain_checkpoint, tmp_path):
    classes = dict.fromkeys(["AutoConfig", "AutoModelForSeq2SeqLM"], "own.Own")
    model = edited(plain_checkpoint("bart"), tmp_path / "model", auto_map=classes)
    (model / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (model / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert jobs.run([{"q": "Why?"}], model=model, prompt="{q}").column("error") == [None]
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(jobs, plain_checkpoint, tmp_path):
    model = edited(plain_checkpoint("bart"), tmp_path / "model", decoder_layers=3)
    with pytest.raises(JobError, match=r"lacks \d+ of the weights"):
        jobs.run([{"q": "Why?"}], model=model, prompt="{q}")
