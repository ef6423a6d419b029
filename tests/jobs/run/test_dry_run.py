import json

import numpy as np
import pytest
import safetensors.torch
from typer.testing import CliRunner

from mmbatch.jobs.cli.commands import app
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.nn.weights import Weights
from mmbatch.pipeline.store.store import Store
from tests.support.jobs import SYSTEM, questions, read_output
from tests.support.media import melody, movie, photo, wav
from tests.support.processes import write_job

EXACT = ("rows", "rows_reused", "rows_failed", "media_items", "media_unique", "store_hits")
ITEMS = {
    "image": [photo(0), photo(1), photo(2, (200, 30)), photo(3)[:-200]],
    "video": [movie(0), movie(1, frames=3), movie(2)[:900]],
    "audio": [wav(melody(0)), wav(melody(1, 2.5)), wav(melody(2))[:900]],
    "speech": [wav(melody(0)), wav(melody(1, 45)), wav(np.zeros(900)), b"RIFF"],
}


def plan(jobs, rows, **settings):
    return plan_job(load_job(write_job(jobs, rows, progress=False, **settings), {}))


@pytest.mark.parametrize(
    ("name", "items", "settings"),
    [
        ("smolvlm", "image", {}),
        ("smolvlm", "image", {"engine": {"prefix_cache": False}}),
        ("smolvlm", "image", {"choices": [f"{n} a" for n in range(200)]}),
        ("smolvlm", "image", {"prompt": None, "tasks": {"x": "{a}{q}", "y": "{a}Why?"}}),
        ("smolvlm", "video", {}),
        ("qwen3_vl", "video", {}),
        ("qwen3_5", "image", {}),
        ("qwen3_5", "video", {"choices": [f"{n} a" for n in range(200)]}),
        ("phi4", "audio", {}),
        ("whisper", "speech", {"prompt": "{a}", "system": None}),
    ],
)
def test_a_plan_counts_what_the_run_does(jobs, checkpoint, name, items, settings, monkeypatch):
    rows = [{"a": item, "q": q} for q in ("Is it?", "Is there?", "Is it?") for item in ITEMS[items]]
    settings = {"model": checkpoint(name), "prompt": "{a}{q}", "system": SYSTEM, **settings}
    for some in (rows[:1], rows):  # the second finds an answer, and an item in the store
        with monkeypatch.context() as patched:
            patched.delattr(Weights, "__getitem__")
            planned = plan(jobs, some, **settings)
        report = jobs.run(some, output=jobs.folder / "out", **settings).report
        for key in (*EXACT, "prompt_tokens", "errors"):
            assert planned[key] == report[key], key
        assert planned["media_to_encode"] == report["media_encoded"]
        assert planned["prefill_tokens"] == pytest.approx(report["prefill_tokens"], rel=0.02)
    assert report["rows_failed"] == 3


def test_a_plan_leaves_nothing_behind_and_shows_the_prompt(jobs):
    job = write_job(jobs, [{"image": b"\x89PNG", "question": "a"}, *questions(1, 1)])
    text = CliRunner().invoke(app, ["plan", str(job)]).stdout
    assert "<global-img><image>[x4]<fake_token_around_image>Is there a cat?<end_of_utt" in text
    assert "1 would fail" in text
    assert json.loads(CliRunner().invoke(app, ["plan", str(job), "--json"]).stdout)["rows"] == 2
    assert sorted(file.name for file in jobs.folder.iterdir()) == ["in.parquet", "job.yaml"]


def test_advice_on_the_order(jobs):
    assert not plan(jobs, questions())["advice"]
    assert not plan(jobs, questions(3, 1), prompt="{question}{image}")["advice"]
    backwards = plan(jobs, questions(), prompt="{question}{image}")
    assert "{question} after it" in backwards["advice"][0]
    assert backwards["first_prompt"].index("cat") < backwards["first_prompt"].index("<image>")


def test_the_estimate_comes_from_earlier_runs_and_grows_with_the_work(jobs):
    assert plan(jobs, questions())["estimated_seconds"] is None
    jobs.run(questions())
    few, many = (plan(jobs, questions(count, 6))["estimated_seconds"] for count in (1, 90))
    assert few < many


@pytest.mark.parametrize(("name", "items"), [("qwen3_vl", "image"), ("whisper", "audio")])
def test_encode_writes_one_pooled_vector_for_each_row(jobs, checkpoint, name, items, monkeypatch):
    first, second, *_, broken = ITEMS[items]
    stored, put = [], Store.put
    monkeypatch.setattr(Store, "put", lambda s, new: stored.extend(new.values()) or put(s, new))
    rows = [{"id": n, "a": item} for n, item in enumerate([first, second, first, broken, None])]
    job = write_job(jobs, rows, model=checkpoint(name), prompt="{a}")
    for _ in range(2):
        result = CliRunner().invoke(app, ["encode", str(job), "--embeddings", jobs.folder / "v"])
        assert result.exit_code == 3
        written = read_output(jobs.folder / "v")
        vectors = [row["embedding"] for row in written]
        assert [row["id"] for row in written] == list(range(5))
        assert vectors[0] == vectors[2] != vectors[1]
        assert vectors[3:] == [None, None]
    assert len(stored) == 2
    tensors = (safetensors.torch.load(entry[1])["embeddings"] for entry in stored)
    means = [one.flatten(0, -2)[:, : len(vectors[0])].mean(0) for one in tensors]
    assert any(np.allclose(mean / mean.norm(), vectors[0], atol=1e-6) for mean in means)
    assert not (jobs.folder / "out").exists()
    refused = CliRunner().invoke(app, ["run", str(job), "--output", jobs.folder / "v"])
    assert "holds embeddings" in str(refused.exception)
