"""What steps ask, and ask again, with a scripted model."""

import json
import random

import pytest

from mmbatch import JobError
from mmbatch.pipeline.request import Answer, packed_details
from tests.jobs.steps.conftest import Killed


def reply(setup, task, prompt):
    """`mod 3 of 7` is 1, and `keep 7` is yes for a tenth."""
    words = prompt.split()
    if "bad" in words:
        return Answer.failed("generate", "bad luck")
    if words[0] == "keep":
        is_kept = int(words[1]) % 10 == 0
        details = packed_details(scores=[0.9, 0.1] if is_kept else [0.2, 0.8])
        return Answer("yes" if is_kept else "no", "stop", 2, 0, None, details)
    if words[0] == "mod":
        return Answer(str(int(words[3]) % int(words[1])), "stop", 4, 1)
    if words[0] == "json":
        return Answer(json.dumps({"n": int(words[1]), "tags": ["é"]}), "stop", 2, 5)
    if words[0] == "long":
        cap = setup.answering[task].max_tokens
        return Answer(
            "x" * min(cap, int(words[1])), "length" if int(words[1]) > cap else "stop", 2, 1
        )
    return Answer(prompt.upper(), "stop", len(words), 10)


@pytest.fixture
def run(jobs, script):
    script.reply = reply

    def call(tasks, rows=None, **keys):
        script.asked.clear()
        rows = rows or [{"n": number} for number in range(30)]
        return jobs.run(
            rows, **{"prompt": None, "output": jobs.folder / "out", **keys}, tasks=tasks
        )

    return call


def prompts(script):
    return sorted(prompt for _, prompt in script.asked)


KEEP = {"prompt": "keep {n}", "choices": ["yes", "no"]}


def test_a_filter_that_passes_a_tenth_leaves_a_tenth_of_the_tokens(run):
    rows = [{"n": number} for number in range(1000)]
    filtered = run({"keep": KEEP, "say": {"prompt": "say {n}", "when": {"keep": True}}}, rows)
    assert filtered.report["output_tokens"] == 1000
    assert filtered.column("say")[:11] == ["SAY 0", *[None] * 9, "SAY 10"]
    opened = run({"keep": KEEP, "say": "say {n}"}, rows)
    assert opened.report["output_tokens"] == 9000
    assert run({"keep": KEEP, "say": {"prompt": "say {n}", "when": {"keep": "no"}}}, rows).column(
        "say"
    )[:2] == [None, "SAY 1"]


def test_a_changed_step_needs_redo_and_only_changed_prompts_follow(run, script):
    tasks = {"keep": KEEP, "rest": "mod 2 of {n}", "say": "say {rest}", "own": "own {n} {rest}"}
    first = run(tasks)
    assert len(script.asked) == 30 + 30 + 2 + 30
    changed = tasks | {"rest": "mod 4 of {n}"}
    with pytest.raises(JobError, match=r"(?s)tasks\.rest\.prompt.*--redo rest"):
        run(changed)
    with pytest.raises(JobError, match="--redo rest"):
        run(changed, redo="say")
    second = run(changed, redo="rest")
    expected = [f"mod 4 of {n}" for n in range(30)] + ["say 2", "say 3"]
    expected += [f"own {n} {n % 4}" for n in range(30) if n % 4 > 1]
    assert prompts(script) == sorted(expected)
    assert second.column("own") == [f"OWN {n} {n % 4}" for n in range(30)]
    assert run(changed).report["rows_reused"] == 30
    assert (run(tasks, redo="rest").rows, script.asked) == (first.rows, [])


def test_redo_of_a_job_without_tasks_and_of_its_model(run, script, checkpoint):
    run({}, prompt="say {n}")
    assert run({}, prompt="tell {n}", redo="response").column("response")[1] == "TELL 1"
    with pytest.raises(JobError, match="the tasks are response"):
        run({}, prompt="tell {n}", redo="answer")
    tasks = {"a": {"prompt": "a {n}", "model": checkpoint("llama")}, "b": "b {n}"}
    run(tasks)
    with pytest.raises(JobError, match=r"tasks\.b\.model"):
        run(tasks, model=checkpoint("qwen2"), redo="a")
    run(tasks, model=checkpoint("qwen2"), redo="b")
    assert {prompt[0] for prompt in prompts(script)} == {"b"}


def test_a_failure_fails_the_steps_after_it_until_it_is_mended(run, script):
    tasks = {"a": "a {text}", "b": "b {a}", "c": "c {b}"}
    rows = [{"text": "bad"}, {"text": "{a} {{b}}"}]
    failed, good = run(tasks, rows).rows
    assert failed["c_error"] == "step: it needs the answer of 'b', which failed"
    assert failed["error"] == "task 'a', generate: bad luck"
    assert good["c"] == "C B A {A} {{B}}"
    script.reply = lambda setup, task, prompt: Answer(prompt.upper(), "stop", 1, 1)
    assert run(tasks, rows).column("c") == ["C B A BAD", good["c"]]
    assert len(script.asked) == 3


def test_a_raised_cap_reaches_the_steps_after_it(run, script):
    tasks = {"a": {"prompt": "long {n}", "max_tokens": 27}, "b": "b {a}"}
    run(tasks)
    tasks["a"]["max_tokens"] = 40
    assert run(tasks).column("b") == [f"B {'X' * n}" for n in range(30)]
    assert prompts(script) == [f"b {'x' * 28}", f"b {'x' * 29}", "long 28", "long 29"]


def test_fields_scores_and_a_column_of_the_same_name(run):
    schema = {
        "type": "object",
        "properties": {
            "n": {"type": "integer"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
    }
    tasks = {
        "keep": KEEP,
        "data": {"prompt": "json {n}", "schema": schema, "when": {"n": {"below": 3}}},
        "say": {"prompt": "s {data.n} {data.tags} {keep_scores.yes}", "when": {"data.n": [0, 2]}},
        "n": "own {n}",
    }
    result = run(tasks)
    assert result.column("say")[:4] == ['S 0 ["É"] 0.9', None, 'S 2 ["É"] 0.2', None]
    assert result.column("data")[2:4] == [{"n": 2, "tags": ["é"]}, None]
    assert result.column("n")[1] == "OWN 1"
    assert run(tasks).rows == result.rows


def test_a_typed_answer_fills_a_prompt_alike_when_it_is_reused(run, script):
    fields = {"more": {"type": "string"}, "n": {"type": "number"}}
    fields["tags"] = {"type": "array", "items": {"type": "string"}}
    data = {"prompt": "json {n}", "schema": {"type": "object", "properties": fields}}
    tasks = {"data": data, "say": "s {data}"}
    assert run(tasks).column("say")[1] == 'S {"MORE": NULL, "N": 1.0, "TAGS": ["É"]}'
    assert run(tasks).report["rows_reused"] == 30


CELLS = [
    (True, [True, "yes", "TRUE", 1], [False, "no", 0, None]),
    (0, [False, "0"], [True, None]),
    ("7", [7, 7.0, " 7 "], [70, "007", None]),
    (["cat", None], ["cat", None, "", ["dog", "cat"]], ["Cat", "cats", ["dog"]]),
    ({"above": 1, "below": 3}, [2, "2.5"], [1, 3, None, "", float("nan")]),
]


@pytest.mark.parametrize(("condition", "passing", "others"), CELLS)
def test_when_on_a_cell(run, condition, passing, others):
    for cell in [*passing, *others]:
        (row,) = run({}, [{"x": cell}], prompt="say", when={"x": condition}).rows
        is_passing = any(cell is one for one in passing)
        assert row["finish_reason"] == ("stop" if is_passing else "skipped"), cell


def test_when_reads_no_media_of_a_skipped_row_and_counts_no_label(run, jobs, command):
    rows = [{"image": "missing.jpg", "meta": {"size": size}, "y": "a"} for size in ("1", "big")]
    result = run({}, rows, prompt="{image}", when={"meta.size": {"above": 5}}, label="y")
    assert result.column("finish_reason") == ["skipped", "error"]
    assert "needs a number, and got 'big'" in result.rows[1]["error"]
    assert result.report["labelled"] == 0
    to = jobs.folder / "texts"
    code, printed = command("export", jobs.folder / "out", "--to", to, "--format", "sidecars")
    assert (code, list(to.glob("*"))) == (0, [])
    assert "skipped 1" in printed


def test_words_under_when_stay_as_typed(run, jobs, command, tmp_path):
    (tmp_path / "in.csv").write_text("zip,land\n010,NO\n8,NO\n010,SE\n")
    keys = f"model: {jobs.model}\nscheduler: inline\nprompt: say {{zip}}\n"
    (tmp_path / "job.yaml").write_text(
        f"{keys}input: in.csv\noutput: o\nwhen: {{zip: 010, land: NO}}"
    )
    code, printed = command("run", tmp_path / "job.yaml")
    assert code == 0
    assert "Skipped: response in 2 of 3 rows" in printed


def test_sampled_steps_keep_their_answers_when_rows_come_before(run, script):
    tasks = {"a": "a {n}", "b": {"prompt": "b {a}", "temperature": 1}}
    assert len(set(run(tasks, [{"n": 1}, {"n": 1}, {"n": 2}]).column("b_request_hash"))) == 3
    run(tasks, [{"n": 0}, {"n": 1}, {"n": 1}, {"n": 2}])
    assert prompts(script) == ["a 0", "b A 0"]


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        (
            {"a": "{b}", "b": {"prompt": "{n}", "when": {"a": 1}}},
            "cycle: (a -> b -> a|b -> a -> b)",
        ),
        ({"a": "{a}"}, "cycle: a -> a"),
        ({"keep": KEEP, "b": {"prompt": "{n}", "when": {"keep": "yse"}}}, "Did you mean 'yes'"),
        ({"keep": KEEP, "b": {"prompt": "{n}", "when": {"kepe": 1}}}, "Did you mean 'keep'"),
        ({"keep": KEEP, "b": "{keep_scores.maybe}"}, "names no choice"),
        ({"a": "{n}", "b": "{a_language}"}, "needs `audio.timestamps"),
        ({"a": "{n}", "b": "{a.x}"}, "has no `schema`"),
        ({"caption": "{n}", "b": "{captoin}"}, "Did you mean 'caption'"),
        ({"a": {"prompt": "{n}", "when": {"n": {"over": 1}}}}, "`above`, `below` or both"),
        ({"a": {"prompt": "{n}", "image": {"max_pixel": 1}}}, "Did you mean 'max_pixels'"),
        ({"a": {"prompt": "{n}", "cascade": {"image": {"max_pixels": 9}}}}, "needs `choices`"),
        ({"a": KEEP | {"cascade": {"agreement": 0.9}}}, "asks just as its task does"),
    ],
)
def test_wrong_steps_are_refused(run, tasks, cause):
    with pytest.raises(JobError, match=cause):
        run(tasks)


@pytest.mark.parametrize("seed", range(3))
def test_stopped_at_any_step_a_chain_resumes_to_the_same_table(run, script, jobs, checkpoint, seed):
    chance = random.Random(seed)
    tasks = {
        "rest": "mod 3 of {n}",
        "say": {"prompt": "say {n}", "when": {"rest": [0, 1]}, "model": checkpoint("llama")},
        "end": "end {say}",
    }
    rows = [{"n": number} for number in range(700)]
    whole = run(tasks, rows, output=jobs.folder / "whole")
    assert script.loaded == [0, 1, 0]
    for _ in range(20):
        script.answers_left = chance.randrange(200, 700)
        try:
            resumed = run(tasks, rows, commit_seconds=chance.choice([0, 30]))
        except Killed:
            continue
        assert resumed.rows == whole.rows
        return
    pytest.fail("It made no progress.")
