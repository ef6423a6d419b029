from pathlib import Path

import pytest

from mmbatch import Job, JobError
from mmbatch.jobs.spec.load import load_job, parse_assignments
from mmbatch.jobs.spec.template import Column, parse_template

MINIMAL = {"input": "in.parquet", "model": "org/name", "prompt": "{image}"}


def test_paths_start_at_the_file_or_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "jobs" / "weights").mkdir(parents=True)
    (tmp_path / "jobs" / "job.yaml").write_text(
        "input: in.parquet\noutput: out\nmodel: weights\nprompt: x\nstore: ~/s\n"
        "engine: {kv_tokens: 64, max_sequences: 2}"
    )
    monkeypatch.chdir(tmp_path)
    overrides = parse_assignments(["output=mine", "engine.kv_tokens=128", "prompt={a}: b"])
    job = load_job("jobs/job.yaml", overrides)
    assert (job.input, job.model) == (f"{tmp_path}/jobs/in.parquet", f"{tmp_path}/jobs/weights")
    assert (job.output, job.store) == (tmp_path / "mine", Path.home() / "s")
    assert (job.engine.kv_tokens, job.engine.max_sequences, job.prompt) == (128, 2, "{a}: b")


def test_a_job_object_takes_overrides():
    job = load_job(Job(**MINIMAL, engine={"kv_tokens": 64}), {"engine": {"batch_tokens": 16}})
    assert (job.model, job.engine.kv_tokens, job.engine.batch_tokens) == ("org/name", 64, 16)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = "input: a\r\nmodel: m\r\nprompt: |\r\n  é {a}\r\n  b\r\nstore_size: 2GB\r\nsystem:\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    job = load_job(tmp_path / "job.yaml", {})
    assert (job.prompt, job.store_size, job.system) == ("é {a}\nb\n", 2 * 10**9, None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"engine": {"kv_token": 3}}, "'engine.kv_token' is unknown. Did you mean 'kv_tokens'"),
        ({"max_tokens": 0}, "`max_tokens` can't be 0"),
        ({"precision": "half"}, "'float16'"),
        ({"prompt": {"image": None}}, "Put it in quotes"),
        ({"prompt": "a { b"}, "literal braces"),
        ({"output": ""}, "`output` is empty"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(JobError, match=message):
        load_job(MINIMAL, keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [("prompt: {a}b", "needs quotes"), ("seed: 1\nseed: 2", "repeats on line 2"), ("", "keys")],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(JobError, match=message):
        load_job(tmp_path / "job.yaml", {})


def test_template():
    assert parse_template("{{{a.b: c}}}x") == ["{", Column("a.b: c"), "}", "x"]


def test_words_stay_as_they_were_typed(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "input: a\nmodel: m\nrevision: 1234567\nprogress: no\nprocessor: {do_resize: no}\ntasks:\n"
        "  on: {prompt: a, choices: [yes, No, null, 007, 1.10, true]}\n"
        "  b: {prompt: a, schema: {type: [string, null], enum: [yes, no, null]}}\n"
    )
    job = load_job(tmp_path / "job.yaml", {})
    assert job.tasks["on"].choices == ["yes", "No", "null", "007", "1.10", "true"]
    assert job.tasks["b"].schema_ == {"type": ["string", "null"], "enum": ["yes", "no", None]}
    assert (job.revision, job.progress, job.processor) == ("1234567", False, {"do_resize": False})
    assert parse_assignments(["choices=[yes, no]"]) == {"choices": ["yes", "no"]}


def load_text(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"input: a\nmodel: m\n{text}")
    return load_job(tmp_path / "job.yaml", {})


@pytest.mark.parametrize(
    ("spelling", "value"),
    [
        ("no", False),
        ("On", True),
        ("y", "y"),
        ("n", "n"),
        ("010", 8),
        ("089", "089"),
        ("0o7", "0o7"),
        ("1:30", 90),
        ("1e3", "1e3"),
        ("1.0e-3", 0.001),
        ("-.5", "-.5"),
    ],
)
def test_values_that_go_into_hashes_read_as_released(tmp_path, spelling, value):
    """YAML readers disagree on these."""
    job = load_text(tmp_path, f"prompt: a\nprocessor:\n  option: {spelling}")
    assert repr(job.processor["option"]) == repr(value)


def test_merge_keys_and_norwegian(tmp_path):
    job = load_text(
        tmp_path,
        "audio: {language: no}\ntasks:\n"
        "  a: &first {prompt: a, choices: [yes, no]}\n"
        "  b: {<<: *first, prompt: b}\n",
    )
    assert (job.tasks["b"].prompt, job.tasks["b"].choices) == ("b", ["yes", "no"])
    assert job.audio.language == "no"


def test_a_schema_file_reads_as_released(tmp_path):
    (tmp_path / "schema.yaml").write_text("enum: [yes, no]")
    assert load_text(tmp_path, "prompt: a\nschema: schema.yaml").schema_ == {"enum": [True, False]}
