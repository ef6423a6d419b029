"""The generic family gives transformers' logits, or the job goes to transformers."""

import functools
import json
import random
import shutil

import pyarrow as pa
import pytest
import torch
import transformers

from mmbatch import JobError
from mmbatch.jobs.report.summary import summarise_plan
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.verify import verify_job
from mmbatch.jobs.spec.job import Job
from mmbatch.models.families.generic import decoder, family, tuning
from mmbatch.models.families.generic.decoder import GenericDecoder
from mmbatch.models.families.generic.survey import Unfit
from mmbatch.models.hardware import choose_placement
from mmbatch.models.kernels.paged import AttentionForm
from mmbatch.pipeline.plain import fitness
from mmbatch.pipeline.protocol import Mode
from tests.models.checkpoint.test_adapters import CPU, train
from tests.models.checkpoint.test_quantised import fp8
from tests.pipeline.plain.test_backend import SCHEMA
from tests.support import tiny_any
from tests.support.jobs import questions
from tests.support.media import melody, wav
from tests.support.sweep import try_checkpoint

TEXT_TYPES = ["cohere2", "exaone4", "mamba", "gemma2", "gpt2", "granite", "olmo3", "opt", "phi"]
TEXT_ROWS = [{"question": "Is there a cat?"}]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    @functools.cache
    def build(name, modality="text"):
        return tiny_any.build(name, tmp_path_factory.mktemp(name), modality)

    return build


@pytest.fixture
def gemma3(built):
    return built("gemma3", "image")


def job_of(jobs, rows, **settings):
    return Job(**jobs.settings(input=pa.Table.from_pylist(rows), **settings))


def assert_in_engine(jobs, folder, modality, **settings):
    outcome = try_checkpoint(jobs, folder, modality, **settings)
    assert (outcome.kind, outcome.note) == ("engine", "")


def decoder_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return GenericDecoder(model, CPU, 5, 8192)


@pytest.mark.parametrize(
    ("name", "modality"),
    [
        ("gemma3", "image"),
        ("gemma4", "image"),
        ("mistral3", "image"),
        ("glm4v", "image"),
        ("llava_onevision", "video"),
        ("internvl", "video"),
        ("audioflamingo3", "audio"),
        ("mixtral", "text"),
        ("deepseek_v3", "text"),
    ],
)
def test_logits(jobs, built, name, modality):
    assert_in_engine(jobs, built(name, modality.replace("video", "image")), modality)


@pytest.mark.parametrize("name", random.Random(0).sample(TEXT_TYPES, 3))
def test_a_handful_of_the_sweep(jobs, built, name):
    assert try_checkpoint(jobs, built(name), "text").kind in ("engine", "transformers")


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl"])
def test_forced_onto_a_family(jobs, checkpoint, monkeypatch, name):
    own = jobs.run(questions(2, 2), model=checkpoint(name))
    monkeypatch.setenv("MMBATCH_FAMILY", "generic")
    generic = jobs.run(questions(2, 2), model=checkpoint(name), backend="engine")
    assert generic.rows == own.rows
    assert generic.report["media_encoded"] == 2  # the two share no entries


def test_a_familys_checkpoint_with_other_layers(jobs, tmp_path):
    assert_in_engine(jobs, tiny_any.build("llama", tmp_path / "m", hidden_act="gelu"), "text")


def test_rows_on_both_sides_of_longropes_switch_share_a_step(jobs, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    limit = {"original_max_position_embeddings": 128}
    model = tiny_any.build("phi3", tmp_path / "m", rope_parameters=rope | limit, **limit)
    rows = [{"question": "Is there a cat? " * count} for count in (1, 40)]
    result = jobs.run(rows, model=model, prompt="{question}", backend="engine", max_tokens=1)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    for row in range(2):
        expected = plain(torch.tensor([result.trace(row).prompt])).logits[0, -1]
        assert (result.first_logits(row) - expected).abs().max() < 1e-4


def test_a_window_longer_than_the_checks_rows(tmp_path):
    found = decoder_of(tiny_any.build("gemma2", tmp_path, sliding_window=4096))
    assert found.shortest_window == 4096
    assert found.survey.forms[:2] == [
        AttentionForm(1 / 16, 4096, 50),
        AttentionForm(1 / 16, None, 50),
    ]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama4_text", {"attention_chunk_size": 4096}, "neither causal nor a sliding window"),
        ("gpt_oss", {}, "takes sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "meet outside attention"),
    ],
)
def test_what_a_short_row_would_not_show(tmp_path, name, changes, cause):
    with pytest.raises(Unfit, match=cause):
        decoder_of(tiny_any.build(name, tmp_path, **changes))


@pytest.mark.parametrize(("name", "changes"), [("bloom", {}), ("falcon", {"alibi": True})])
def test_alibi_is_left_to_transformers(jobs, tmp_path, name, changes):
    model = tiny_any.build(name, tmp_path / "m", **changes)
    assert try_checkpoint(jobs, model, "text").kind == "transformers"


def test_an_encoder_that_feeds_several_layers(jobs, checkpoint, monkeypatch):
    monkeypatch.setenv("MMBATCH_FAMILY", "generic")
    with pytest.raises(JobError, match="its image reaches the language model as"):
        jobs.run(questions(1, 1), model=checkpoint("qwen3_vl"), backend="engine")
    result = jobs.run(TEXT_ROWS, model=checkpoint("qwen3_vl"), prompt="{question}")
    assert result.report["backend"] == "engine"


def test_a_second_item_that_the_processor_would_refuse(jobs, built):
    rows = [{"audio": [wav(melody(0))] * count} for count in (1, 2)]
    model = built("audioflamingo3", "audio")
    one, two = jobs.run(rows, model=model, prompt="{audio}What?", backend="engine").column("error")
    assert one is None
    assert "takes one audio in a row, not 2" in two


PLANTED = {
    "no spans": (GenericDecoder, "spans", lambda self, prompt: ()),
    "no media": (decoder, "_put_media", lambda *arguments: None),
    "wrong heads": (GenericDecoder, "_by_token", lambda self, x: x[0].transpose(0, 1).flip(1)),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_error_falls_back(jobs, gemma3, monkeypatch, caplog, fault, precision):
    settings = {"model": gemma3, "precision": precision}
    expected = jobs.run(questions(1, 2), **settings, backend="transformers")
    monkeypatch.setattr(*PLANTED[fault])
    result = jobs.run(questions(1, 2), **settings)
    assert result.report["backend"] == "transformers"
    assert result.rows == expected.rows
    assert caplog.text.count("The engine can't run this model: on ") == 1
    with pytest.raises(JobError, match="The engine can't run this model: on "):
        jobs.run(questions(1, 2), **settings, backend="engine")


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "int8", "int8-full"])
def test_other_precisions_pass(jobs, gemma3, precision):
    result = jobs.run(questions(1, 2), model=gemma3, precision=precision, backend="engine")
    assert result.column("error") == [None, None]
    assert ("linear_int8" in result.report["kernels"]) == ("int8" in precision)


def test_the_verdict_is_remembered_and_planned_with(jobs, gemma3, monkeypatch):
    checked = []
    check = fitness._check
    monkeypatch.setattr(fitness, "_check", lambda *given: checked.append(given[2]) or check(*given))
    job = job_of(jobs, questions(2, 2), model=gemma3)
    assert "engine (the generic family, if it passes its check" in summarise_plan(plan_job(job))
    jobs.run(TEXT_ROWS, model=gemma3, prompt="{question}")
    run_job(job, Mode.ENCODE)
    plan = plan_job(job)
    report = run_job(job)
    assert checked == [["text"], ["image"]]
    assert (plan["backend"], report["backend"], report["store_hits"]) == ("engine", "engine", 2)
    assert "has passed" in plan["backend_reason"]
    assert plan["prefill_tokens"] == report["prefill_tokens"]
    jobs.run(TEXT_ROWS, model=gemma3, prompt="{question}", precision="bfloat16")
    assert checked[2:] == [["text"]]


def test_a_plan_knows_what_the_configuration_rules_out(jobs, built):
    plan = plan_job(job_of(jobs, TEXT_ROWS, model=built("bart"), prompt="{question}"))
    assert (plan["backend"], plan["backend_reason"]) == ("transformers", "it is an encoder-decoder")


def test_workers_follow_the_first_replica(jobs, built, caplog):
    rows = questions(2, 1)
    settings = {"model": built("paligemma", "image"), "max_tokens": 2}
    result = jobs.run(rows, **settings, scheduler=None)
    assert result.report["backend"] == "transformers"
    assert result.rows == jobs.run(rows, **settings, backend="transformers").rows
    assert "The engine can't run this model" in caplog.text


def test_the_transformers_back_ends_answers_are_reused(jobs, gemma3):
    settings = {"model": gemma3, "output": jobs.folder / "out"}
    jobs.run(questions(1, 2), **settings, backend="transformers")
    report = jobs.run(questions(2, 2), **settings).report
    assert (report["backend"], report["rows_reused"], report["rows_answered"]) == ("engine", 2, 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"choices": ["yes", "a cat", "a cart"], "logprobs": True},
        {"schema": SCHEMA, "max_tokens": 60},
    ],
    ids=["choices", "schema"],
)
def test_forms_of_answer(jobs, gemma3, settings):
    ours = jobs.run(questions(1, 2), model=gemma3, backend="engine", **settings)
    theirs = jobs.run(questions(1, 2), model=gemma3, backend="transformers", **settings)
    for row, expected in zip(ours.rows, theirs.rows, strict=True):
        for name in expected:
            if name.endswith(("scores", "logprobs")):
                expected[name] = pytest.approx(expected[name], abs=1e-4)
        assert row == expected


def test_verify(jobs, gemma3):
    lines = verify_job(job_of(jobs, questions(2, 1), model=gemma3, backend="engine"), 2).lines
    assert lines == ["Agreement with transformers: 2/2 answers, 2/2 prompt lengths."]


def test_a_quantised_model_with_an_adapter(jobs, built, tmp_path):
    fp8(built("mistral"), tmp_path / "fp8", [8, 16])
    train(built("mistral"), tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    assert_in_engine(jobs, tmp_path / "fp8", "text", adapter=str(tmp_path / "lora"))


def test_encoder_and_decoder_hold_one_copy_of_the_weights(gemma3, monkeypatch):
    monkeypatch.setattr(tuning, "make_linear", lambda weight, bias, **_: _Copying(weight, bias))
    generic = family.GenericFamily(gemma3, {})
    placement = choose_placement("cpu", "float32")
    generic.load_decoder(placement)
    generic.load_encoder(placement, "image")
    weights = dict(generic.model(placement).named_parameters())
    kept = [weights[name].untyped_storage().nbytes() for name in weights if "q_proj.w" in name]
    assert kept == [4] * 6


class _Copying(tuning.Linear):
    def __init__(self, weight, bias):
        super().__init__(weight.clone(), bias)


def test_suppressed_tokens_are_left_to_transformers(jobs, built, tmp_path):
    model = shutil.copytree(built("mistral"), tmp_path / "m")
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7]}))
    with pytest.raises(JobError, match="force or suppress tokens"):
        jobs.run(TEXT_ROWS, model=model, prompt="{question}", backend="engine")
