import json

import pyarrow.parquet as pq
import pytest

from mmbatch.jobs.report.summary import summarise
from mmbatch.models.inputs.reasoning import split_without_prompt
from mmbatch.pipeline.engine.engine import Engine
from tests.support.jobs import questions
from tests.support.scripted import script, with_tokenizer
from tests.support.tiny import TEXT_TEMPLATE

ROWS = [{"question": "Is there a cat?"}, {"question": "Why?"}]
THOUGHT = "<think>\nIt purrs.\nSo yes.\n</think>\n\n"
EMPTY = "<think>\n\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}" + EMPTY + "{% endif %}"
OPENS = "{{ '<think>\\n' }}"
FLAG = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
TOKENS = {
    "special": lambda tokenizer: tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True),
    "added": lambda tokenizer: tokenizer.add_tokens(["<think>", "</think>"]),
    "plain": None,
}


@pytest.fixture
def thinker(jobs, checkpoint, monkeypatch):
    """Makes the jobs' model one that writes `text`. Gives a function that runs it."""

    def make(text, ending=SWITCH, tokens="added"):
        folder = jobs.folder / "thinker"
        with_tokenizer(checkpoint("qwen3"), folder, TEXT_TEMPLATE + ending, TOKENS[tokens])
        script(monkeypatch, folder, lambda sequence: text)
        jobs.model = folder
        shared = {"prompt": "{question}", "max_tokens": 80}
        return lambda rows=ROWS, **keys: jobs.run(rows, **shared | keys)

    return make


def scores_after(jobs, checkpoint, ending, tokens):
    """Those of a model whose template ends so, and that is given no say."""
    template = TEXT_TEMPLATE + "{{ " + json.dumps(ending) + " }}"
    model = with_tokenizer(checkpoint("qwen3"), jobs.folder / "told", template, TOKENS[tokens])
    result = jobs.run(ROWS, model=model, prompt="{question}", choices=["yes", "no"])
    return pytest.approx([row["yes"] for row in result.column("response_scores")], rel=1e-3)


@pytest.mark.parametrize("ending", [SWITCH, OPENS], ids=["model opens", "template opens"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_every_form_of_answer(thinker, jobs, checkpoint, ending, tokens):
    run = thinker(THOUGHT + '{"cat": true}', ending, tokens)
    tasks = {
        "text": {},
        "typed": {"schema": FLAG},
        "stopped": {"stop": ["\n", ":"]},
        "chosen": {"choices": ["yes", "no"]},
    }
    tasks = {name: task | {"prompt": "{question}"} for name, task in tasks.items()}
    result = run(prompt=None, tasks=tasks, reasoning="separate", logprobs=True)
    row = result.rows[0]
    assert (row["text"], row["typed"], row["stopped"]) == ('{"cat": true}', {"cat": True}, '{"cat"')
    assert {row[f"{name}_reasoning"] for name in tasks} == {"It purrs.\nSo yes."}
    assert {row[f"{name}_prompt_tokens"] for name in tasks} == {row["text_prompt_tokens"]}
    assert (
        len(row["typed_logprobs"]) == row["typed_output_tokens"] > row["chosen_output_tokens"] > 0
    )
    assert (row["finish_reason"], result.report["answers_with_reasoning"]) == ("stop", 0)
    scores = [cell["yes"] for cell in result.column("chosen_scores")]
    assert scores == scores_after(jobs, checkpoint, THOUGHT, tokens)


@pytest.mark.parametrize("ending", [SWITCH, OPENS], ids=["model opens", "template opens"])
def test_by_default_a_form_begins_after_an_empty_block(thinker, jobs, checkpoint, ending):
    run = thinker(EMPTY + '{"cat": true}', ending)
    assert run(schema=FLAG).column("response") == [{"cat": True}] * 2
    result = run(choices=["yes", "no"])
    assert "response_reasoning" not in result.rows[0]
    scores = [cell["yes"] for cell in result.column("response_scores")]
    assert scores == scores_after(jobs, checkpoint, EMPTY, "added")


@pytest.mark.parametrize("tokens", ["special", "plain"])
def test_the_summary_tells_of_inline_reasoning(thinker, tokens):
    result = thinker(THOUGHT + "Yes", OPENS, tokens)()
    assert result.rows[0]["response"].startswith("It purrs.")
    assert "2 answers hold the model's reasoning" in summarise(result.report)


def test_thinking_that_the_job_turns_on_comes_before_the_schema(thinker):
    run = thinker(THOUGHT + '{"cat": true}')
    row = run(schema=FLAG, chat_template_kwargs={"enable_thinking": True}).rows[0]
    assert row["response"] == {"cat": True}
    assert row["output_tokens"] > run(schema=FLAG).rows[0]["output_tokens"] + 10


def test_reasoning_that_is_cut_off(thinker):
    run = thinker("<think>" + "z" * 50)
    cut = {"reasoning": "separate", "max_tokens": 9}
    for keys, responses in [
        ({}, [""]),
        ({"stop": "!"}, [""]),
        ({"choices": ["a", "b"]}, ["a", "b"]),
    ]:
        row = run(**cut, **keys).rows[0]
        assert (row["response_reasoning"], row["finish_reason"]) == ("z" * 8, "length")
        assert row["response"] in responses
    assert "no room for the answer in max_tokens (9)" in run(**cut, schema=FLAG).rows[0]["error"]


def test_reasoning_that_loops_is_closed(thinker):
    run = thinker("<think>" + " the" * 99)
    row = run(reasoning="separate", loops="stop", schema=FLAG).rows[0]
    assert (list(row["response"]), row["finish_reason"]) == (["cat"], "repetition")
    assert set(row["response_reasoning"].split()) == {"the"}


def test_reasoning_that_fills_the_context_fails_its_row_alone(thinker):
    run = thinker("<think>" + "z" * 30 + "</think>")
    rows = [{"question": "z" * 990}, {"question": "z"}]
    errors = run(rows, reasoning="separate", choices=["a", "b"]).column("error")
    assert ("context length" in errors[0], errors[1]) == (True, None)


def test_a_model_that_does_not_think_answers_as_ever(jobs):
    rows = questions(1, 2)
    for keys, column in [({"choices": ["yes", "no"]}, "response_scores"), ({}, "response")]:
        result = jobs.run(rows, reasoning="separate", **keys)
        expected = jobs.run(rows, **keys).column(column)
        assert result.column(column) == [pytest.approx(one, abs=1e-4) for one in expected]
        assert result.column("response_reasoning") == [None, None]


def test_the_answer_s_pass_keeps_images_and_their_positions(jobs, checkpoint, monkeypatch):
    model = checkpoint("qwen2_vl")
    script(monkeypatch, model, lambda sequence: THOUGHT + "a cat")
    prompts = []
    add = Engine.add

    def noting(self, name, prompt, *rest):
        prompts.append(prompt)
        add(self, name, prompt, *rest)

    monkeypatch.setattr(Engine, "add", noting)
    result = jobs.run(questions(1, 1), model=model, reasoning="separate", stop="t", max_tokens=60)
    first, second = prompts
    assert (result.rows[0]["response"], second.items) == ("a ca", first.items)
    assert (second.positions == first.positions_of(0, len(second.token_ids))).all()


def test_the_column_survives_reruns(thinker, jobs):
    run = thinker(THOUGHT + "Yes")
    job = {"reasoning": "separate", "output": jobs.folder / "kept"}
    before = run(**job).rows
    run(ROWS[1:], **job)
    files = [*job["output"].glob("*.parquet"), *job["output"].glob("_mmbatch/*.aside")]
    footers = [json.loads(pq.read_metadata(file).metadata[b"mmbatch"]) for file in files]
    assert [footer["version"] for footer in footers] == [3, 3]
    again = run(**job)
    assert (again.rows, again.report["rows_reused"]) == (before, 2)
    named = run(prompt=None, tasks={"why": "{question}"}, **job)
    assert named.report["rows_reused"] == 2
    assert named.column("why_reasoning") == ["It purrs.\nSo yes."] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>a</think> b", ("a", "b")),
        ("a\n</think>\n\nb </think>", ("a", "b </think>")),
        ("<think>a", ("a", "")),
        ("<think>\n\n</think>b", (None, "b")),
        ("[THINK]a[/THINK]b", ("a", "b")),
        ("The page says <think>a</think>.", (None, "The page says <think>a</think>.")),
    ],
)
def test_finished_text(text, expected):
    assert split_without_prompt(text) == expected


def test_on_the_transformers_back_end(thinker):
    run = thinker(THOUGHT + '{"cat": true}')
    result = run(schema=FLAG, reasoning="separate", backend="transformers")
    assert result.column("response") == [{"cat": True}] * 2
    assert result.column("response_reasoning") == ["It purrs.\nSo yes."] * 2
