"""A bad row fails alone; a bad job is refused before any work."""

import shutil

import pyarrow as pa
import pytest
import torch

from mmbatch import JobError
from mmbatch.models.families.smolvlm import TileEncoder
from tests.support.jobs import questions
from tests.support.media import photo, picture, saved

GOOD = questions(2, 1)


@pytest.mark.parametrize(
    ("bad", "settings", "error"),
    [
        ({"image": saved(picture(1), "JPEG")[:-90]}, {}, "decode, column 'image': OSError"),
        ({"image": b"<html>404</html>"}, {}, "decode, column 'image': the file is not an image"),
        ({"image": b""}, {}, "scan, column 'image': the file is empty"),
        ({"image": bytes(20_001)}, {"limits": {"bytes": "20kB"}}, "limits.bytes"),
        ({"image": photo(1, (90, 90))}, {"limits": {"pixels": 8000}}, "limits.pixels"),
        ({"question": "cat " * 2000}, {}, "context length of 1024"),
        ({"question": "x" * 10**7}, {}, "context length of 1024"),
        ({"question": "cat " * 200}, {"engine": {"kv_tokens": 128}}, "engine.kv_tokens"),
        ({"image": None, "question": None}, {}, "the prompt is empty"),
    ],
)
def test_a_bad_row_fails_alone(jobs, bad, settings, error):
    result = jobs.run([GOOD[0], GOOD[0] | bad, GOOD[1]], **settings)
    failed = result.rows.pop(1)
    assert error in failed["error"]
    assert (failed["response"], failed["finish_reason"]) == (None, "error")
    assert result.column("response") == jobs.run(GOOD).column("response")
    assert (result.report["rows"], result.report["rows_failed"]) == (3, 1)


def test_invalid_text_fails_its_row(jobs):
    texts = pa.array([b"fine", b"\xff\xfe"]).view(pa.string())
    result = jobs.run(pa.table({"question": texts}), prompt="{question}", keep=[])
    assert result.rows[0]["error"] is None
    assert "column 'question'" in result.rows[1]["error"]


def test_a_row_over_the_context_encodes_nothing(jobs):
    result = jobs.run([{"image": [photo(seed) for seed in range(100)], "question": "Why?"}])
    assert "context length" in result.rows[0]["error"]
    assert result.report["media_encoded"] == 0
    assert result.report["media_decoded"] < 40


def test_an_answer_stops_at_the_context_length(jobs):
    row = jobs.run([{"question": "1" * 1005}], prompt="{question}", max_tokens=50).rows[0]
    assert (row["finish_reason"], row["prompt_tokens"] + row["output_tokens"]) == ("length", 1024)


def test_an_item_that_the_encoder_fails_on_fails_alone(jobs, monkeypatch):
    encode = TileEncoder._encode
    monkeypatch.setattr(
        TileEncoder, "_encode", lambda self, x: encode(self, x) * (torch.nan if x.min() == 1 else 1)
    )
    white = saved(picture(0).point(lambda value: 255))
    errors = jobs.run([*questions(8, 1), {"image": white, "question": "Why?"}]).column("error")
    assert errors[:8] == [None] * 8
    assert errors[8].startswith("encode, column 'image': the embeddings are not finite")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{image}{questoin}"}, "Did you mean 'question'"),
        ({"keep": ["nothing"]}, "`keep` names the column 'nothing'"),
        ({"media": {"image": "audio"}}, "Supported: .*SmolVLM2"),
        ({"model": "./missing"}, "does not exist"),
        ({"processor": {"do_image_spliting": False}}, "Did you mean 'do_image_splitting'"),
        ({"processor": {"do_image_splitting": "perhaps"}}, "`processor` setting is wrong"),
        ({"processor": {"max_image_size": {"longest_edge": 64}}}, "max_image_size"),
        ({"engine": {"kv_tokens": 10**12}}, "free memory"),
    ],
)
def test_a_refused_job_leaves_the_output_alone(jobs, tmp_path, settings, message):
    jobs.run(GOOD, output=tmp_path / "out")
    before = sorted((tmp_path / "out").iterdir())
    with pytest.raises(JobError, match=message):
        jobs.run(GOOD, output=tmp_path / "out", overwrite=True, **settings)
    assert sorted((tmp_path / "out").iterdir()) == before


def test_broken_models_are_refused(jobs, tmp_path):
    model = shutil.copytree(jobs.model, tmp_path / "model")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(JobError, match="can't be read"):
        jobs.run(GOOD, model=model)
    (model / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(JobError, match="'bert' are not supported"):
        jobs.run(GOOD, model=model)
