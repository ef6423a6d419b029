"""Steps on real tiny models, against the same tasks as jobs of their own."""

import json
import signal
import statistics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmbatch
from mmbatch import JobError
from mmbatch.jobs.run.feeding.parcel_sizes import ParcelSizes
from tests.support.jobs import read_output
from tests.support.media import clip, melody, photo, picture, wav
from tests.support.processes import COMMAND, wait_until

PERSON = {"prompt": "{image}Is there a person?", "choices": ["yes", "no"]}
PHOTOS = [{"id": seed, "image": photo(seed)} for seed in range(8)]


def chain(jobs, checkpoint):
    """Half of the photos pass its filter."""
    scores = [row["yes"] for row in jobs.run(PHOTOS, **PERSON).column("response_scores")]
    middle = statistics.median(scores)
    tasks = {
        "short": {"prompt": "Shorten: {caption}.", "model": checkpoint("llama")},
        "caption": {"prompt": "{image}Caption.", "when": {"person_scores.yes": {"above": middle}}},
        "person": PERSON,
    }
    return tasks, [score > middle for score in scores]


def test_a_chain_answers_as_three_jobs_with_files_between(jobs, checkpoint, command):
    tasks, passes = chain(jobs, checkpoint)
    output = jobs.folder / "chain"
    result = jobs.run(PHOTOS, prompt=None, tasks=tasks, output=output)
    kept = [row for row, has_passed in zip(PHOTOS, passes, strict=True) if has_passed]
    captions = jobs.run(kept, prompt="{image}Caption.").column("response")
    rows = [{"caption": caption} for caption in captions]
    shorts = jobs.run(rows, prompt="Shorten: {caption}.", model=checkpoint("llama"))
    answered = [row for row in result.rows if row["caption_finish_reason"] != "skipped"]
    assert [row["id"] for row in answered] == [row["id"] for row in kept]
    assert [row["caption"] for row in answered] == captions
    assert [row["short"] for row in answered] == shorts.column("response")
    assert [row["short_prompt_tokens"] for row in answered] == shorts.column("prompt_tokens")
    for row in result.rows:
        if row not in answered:
            assert (row["short"], row["short_finish_reason"], row["error"]) == (
                None,
                "skipped",
                None,
            )
    assert result.report["skipped"] == {"short": 4, "caption": 4, "person": 0}

    again = jobs.run(PHOTOS, prompt=None, tasks=tasks, output=output)
    assert (again.report["rows_reused"], again.report["device"]) == (8, None)
    assert again.rows == result.rows
    assert command("report", output)[0] == 0
    assert "(skipped)" in (output / "_mmbatch" / "report.html").read_text()


def test_steps_on_one_model_share_the_encoding_and_the_prefix(jobs, monkeypatch):
    monkeypatch.setattr(ParcelSizes, "note_encoded", lambda *_: None)  # as small as a real model's
    rows = [{"image": photo(seed)} for seed in range(60)]
    tasks = {"person": PERSON, "caption": {"prompt": "{image}Why {person}?"}}
    engine = {"kv_tokens": 1536, "max_sequences": 4}  # far less than all photos take
    report = jobs.run(rows, prompt=None, tasks=tasks, engine=engine, max_tokens=1).report
    alone = jobs.run(rows, engine=engine, **PERSON).report
    assert report["media_encoded"] == 60
    assert alone["prefill_tokens"] > 1536
    assert report["prefill_tokens"] < 1.5 * alone["prefill_tokens"]


def test_whisper_then_a_text_model(jobs, checkpoint):
    rows = [{"audio": wav(melody(seed))} for seed in range(3)]
    tasks = {"said": "{audio}", "gist": {"prompt": "Sum up: {said}", "model": checkpoint("llama")}}
    keys = {"model": checkpoint("whisper"), "audio": {"language": "en"}}
    result = jobs.run(rows, prompt=None, tasks=tasks, **keys)
    alone = jobs.run(rows, prompt="{audio}", **keys)
    assert result.column("said_request_hash") == alone.column("request_hash")
    texts = [{"said": text} for text in alone.column("response")]
    gists = jobs.run(texts, prompt="Sum up: {said}", model=checkpoint("llama"))
    assert result.column("gist") == gists.column("response")


def test_a_step_may_ask_for_a_transcripts_language(jobs, checkpoint):
    gist = {"prompt": "Sum up: {said}", "model": checkpoint("llama")}
    tasks = {code: gist | {"when": {"said_language": code}} for code in ("en", "xx")}
    keys = {"model": checkpoint("timed_whisper"), "audio": {"language": "en", "timestamps": True}}
    result = jobs.run(
        [{"audio": wav(melody(3, 2))}], prompt=None, tasks=tasks | {"said": "{audio}"}, **keys
    )
    assert result.report["skipped"] == {"en": 0, "xx": 1, "said": 0}


def test_one_model_hears_a_clip_and_another_sees_it(jobs, checkpoint):
    rows = [{"video": clip([picture(0), picture(1)], [0, 1], audio=melody(0, 2))}]
    tasks = {
        "said": {"prompt": "{video}", "model": checkpoint("whisper")},
        "seen": "{video}{said}?",
    }
    (row,) = jobs.run(rows, prompt=None, tasks=tasks).rows
    heard = jobs.run(rows, prompt="{video}", model=checkpoint("whisper")).column("response")
    assert [row["said"]] == heard
    seen = jobs.run([rows[0] | {"said": row["said"]}], prompt="{video}{said}?")
    assert [row["seen"]] == seen.column("response")


def test_a_task_has_its_own_media_settings(jobs):
    small = {"do_image_splitting": False}
    tasks = {"large": "{image}Why?", "small": {"prompt": "{image}Why?", "processor": small}}
    result = jobs.run(PHOTOS[:2], prompt=None, tasks=tasks)
    alone = jobs.run(PHOTOS[:2], prompt="{image}Why?", processor=small)
    for name in ("prompt_tokens", "request_hash"):
        assert (
            result.column(f"small_{name}") == alone.column(name) != result.column(f"large_{name}")
        )
    tasks["small"]["processor"] = {"do_splitting": False}
    with pytest.raises(JobError, match="no 'do_splitting'"):
        jobs.run(PHOTOS[:2], prompt=None, tasks=tasks, output=jobs.folder / "refused")
    assert not list(jobs.folder.glob("refused/*.parquet"))


def test_models_take_turns_when_the_scratch_folder_is_full(jobs, checkpoint):
    tasks, _ = chain(jobs, checkpoint)
    rows = [{"image": photo(seed)} for seed in range(40)]
    whole = jobs.run(rows, prompt=None, tasks=tasks)
    assert jobs.run(rows, prompt=None, tasks=tasks, scratch_size=20_000).rows == whole.rows


def test_the_plan_shows_the_steps(jobs, checkpoint, command, tmp_path):
    tasks, _ = chain(jobs, checkpoint)
    pq.write_table(pa.Table.from_pylist(PHOTOS), tmp_path / "in.parquet")
    keys = jobs.settings(input=tmp_path / "in.parquet", prompt=None, tasks=tasks)
    (tmp_path / "job.json").write_text(json.dumps(keys, default=str))
    assert "Step:    short, on " in command("plan", tmp_path / "job.json")[1]
    plan = json.loads(command("plan", tmp_path / "job.json", "--json")[1])
    steps = [(step["task"], step["after"]) for step in plan["steps"]]
    assert steps == [("person", []), ("caption", ["person"]), ("short", ["caption"])]
    assert (plan["rows_to_answer"], plan["most_output_tokens"]) == (8, 2 * 8 * 5)
    assert "Shorten: {caption}." in plan["first_prompts"]["short"]
    code, printed = command("verify", tmp_path / "job.json", "--rows", 1)
    assert (code, printed.count("1/1 answers")) == (0, 3), printed
    assert command("encode", tmp_path / "job.json")[0] == 0


def test_killed_between_its_models_a_chain_on_workers_resumes(
    jobs, checkpoint, background, tmp_path
):
    tasks, _ = chain(jobs, checkpoint)
    whole = jobs.run(PHOTOS, prompt=None, tasks=tasks)
    pq.write_table(pa.Table.from_pylist(PHOTOS), tmp_path / "in.parquet")
    keys = jobs.settings(input=tmp_path / "in.parquet", prompt=None, tasks=tasks, scheduler=None)
    (tmp_path / "job.json").write_text(json.dumps(keys, default=str))
    process = background.start(*COMMAND, "run", tmp_path / "job.json")
    wait_until(lambda: list(keys["output"].glob("_mmbatch/*.aside")))
    process.send_signal(signal.SIGKILL)
    process.wait()
    report = mmbatch.run(keys)
    assert read_output(keys["output"]) == whole.rows
    assert report["output_tokens"] <= sum(whole.column("short_output_tokens"))
