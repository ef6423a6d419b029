"""SigLIP and CLIP, against transformers."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from mmbatch import JobError
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.pipeline.protocol import Mode
from tests.support.jobs import read_output
from tests.support.media import clip, photo, picture

PHOTOS = [photo(seed, size) for seed, size in enumerate([(64, 48), (30, 90), (200, 200)])]
TEXTS = ["a cat", "an image in detail", "it"]


@pytest.fixture(params=["siglip", "clip"])
def model(request, checkpoint):
    return checkpoint(request.param)


def embedded(jobs, rows, **keys):
    keys = jobs.settings(input=rows, **keys)
    return run_job(load_job(keys, {}), Mode.EMBED), read_output(keys["output"])


@torch.inference_mode()
def plain(folder, photos=PHOTOS):
    images = [Image.open(io.BytesIO(one)) for one in photos]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = tokenizer(TEXTS, padding="max_length", max_length=24, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(texts["input_ids"], **pixels)


def test_vectors_of_images_and_texts_match(jobs, model, kernel_set):
    expected = plain(model)
    _, rows = embedded(jobs, [{"image": one} for one in PHOTOS], model=model, prompt=None)
    assert torch.tensor([row["embedding"] for row in rows]).allclose(
        expected.image_embeds, atol=1e-5
    )
    assert [len(row["perceptual_hash"]) for row in rows] == [16] * 3
    texts = [{"text": text} for text in [*TEXTS, "word " * 30]]
    *rows, too_long = embedded(jobs, texts, model=model, prompt="{text}")[1]
    assert torch.tensor([row["embedding"] for row in rows]).allclose(
        expected.text_embeds, atol=1e-5
    )
    assert "the model takes 24" in too_long["error"]


def test_choices_cost_one_encoding(jobs, model, caplog):
    rows = [{"image": one} for one in PHOTOS]
    embedded(jobs, rows, model=model, prompt="{image}")
    result = jobs.run(rows, model=model, prompt="{image}Which?", choices=TEXTS)
    scores = torch.tensor([list(one.values()) for one in result.column("response_scores")])
    expected = plain(model).logits_per_image.softmax(1)
    assert scores.allclose(expected, atol=1e-5)
    assert result.column("response") == [TEXTS[best] for best in expected.argmax(1)]
    assert (result.report["store_hits"], result.report["media_encoded"]) == (3, 0)
    assert "reads no prompt" in caplog.text


def test_a_clip_is_the_mean_of_its_frames_and_int8_stays_close(jobs, model):
    frames = [picture(0), picture(1)]
    mean = F.normalize(plain(model, [photo(0), photo(1)]).image_embeds.mean(0), dim=0)
    for precision, least in (("float32", 0.99999), ("int8", 0.98)):
        keys = {"prompt": "{video}", "video": {"frames": 2}, "precision": precision}
        (row,) = embedded(jobs, [{"video": clip(frames, [0, 1])}], model=model, **keys)[1]
        assert np.dot(row["embedding"], mean.numpy()) > least


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "writes no text"),
        ({"choices": ["a", "b " * 40]}, "is too long"),
        ({"choices": TEXTS, "processor": {"size": {"height": 9, "width": 9}}}, "48 x 48"),
        ({"choices": TEXTS, "backend": "transformers"}, "gives no vectors"),
    ],
)
def test_what_they_cannot_do_is_refused(jobs, checkpoint, keys, cause):
    with pytest.raises(JobError, match=cause):
        jobs.run([{"image": PHOTOS[0]}], model=checkpoint("siglip"), prompt="{image}", **keys)


def test_plan(jobs, checkpoint, command, tmp_path):
    pq.write_table(pa.table({"image": PHOTOS}), tmp_path / "in.parquet")
    flags = [
        "--input",
        tmp_path / "in.parquet",
        "--model",
        checkpoint("siglip"),
        "--choices",
        "a,b",
    ]
    assert "3 to encode" in command("plan", *flags)[1]
    plan = json.loads(command("plan", *flags, "--json")[1])
    assert (plan["rows_to_answer"], plan["media_to_encode"], plan["prompt_tokens"]) == (3, 3, 0)
