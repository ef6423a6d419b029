"""Batch lines as people write them for OpenAI and vLLM."""

import json
import re
import shutil

import pytest
import torch

from mmbatch.jobs.sources import openai_batch
from tests.support.jobs import chat_of, reference
from tests.support.media import photo
from tests.support.processes import write_job

ASKED = [{"role": "user", "content": "Is there a cat?"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "There is"}]
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
AS_FLAG = {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content | trim }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
    "{% if enable_thinking is false %}Done.{% endif %}{{ hint }}{% endif %}"
)


def write_lines(jobs, bodies):
    lines = [{"custom_id": "a", "body": {"messages": ASKED, **body}} for body in bodies]
    (jobs.folder / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return jobs.folder / "lines.jsonl"


def answer(jobs, bodies, **settings):
    return jobs.run(write_lines(jobs, bodies), prompt=None, **settings)


@pytest.fixture
def thinker(jobs, checkpoint):
    jobs.model = shutil.copytree(checkpoint("qwen3"), jobs.folder / "model")
    (jobs.model / "chat_template.jinja").write_text(TEMPLATE)
    return jobs.model


def test_values_that_mean_no_setting_change_no_hash(jobs):
    bodies = [
        {},
        {"top_k": -1, "max_tokens": -1, "temperature": None, "stop": ""},
        {"max_completion_tokens": -1, "stop": [], "response_format": None, "n": 1},
        {"stop": [""], "stop_token_ids": [], "min_p": 0.1, "repetition_penalty": 1.0},
        {"add_generation_prompt": True, "continue_final_message": False, "echo": False},
        {"chat_template_kwargs": {}, "mm_processor_kwargs": {}, "structured_outputs": {}},
        {"skip_special_tokens": True, "user": "me", "model": "any", "guided_json": None},
    ]
    result = answer(jobs, bodies)
    assert result.column("error") == [None] * len(bodies)
    assert len(set(result.column("request_hash"))) == 1


def test_sampling_keys(jobs):
    greedy = [{"top_p": 0}, {"min_p": 1}, {"top_k": 1}, {"extra_body": {"top_k": 1}}]
    free = [{"top_k": -1}, {"seed": -1}, {"seed": 2**80}, {"top_k": 2**80}, {"min_p": 0.001}]
    result = answer(jobs, [{}, *({"temperature": 2, **body} for body in greedy + free)])
    assert set(result.column("error")) == {None}
    first, *others = result.column("response")
    assert [other == first for other in others] == [True] * len(greedy) + [False] * len(free)


def test_a_line_s_penalty_is_that_of_transformers(jobs):
    penalties = [0.5, None, 3.0]
    result = answer(jobs, [{"repetition_penalty": one} for one in penalties], max_tokens=30)
    plain = reference(jobs.model)
    inputs = plain.inputs(chat_of(ASKED[0]["content"]))
    for index, penalty in enumerate(penalties):
        with torch.inference_mode():
            tokens = plain.generate({**inputs, "repetition_penalty": penalty}, 30)
        assert result.trace(index).prompt + result.trace(index).output == tokens[0].tolist()
    assert len(set(result.column("response"))) == 3


def test_a_stop_token(jobs):
    third = answer(jobs, [{}]).trace(0).output[2]
    row = answer(jobs, [{"stop_token_ids": [third]}]).rows[0]
    assert (row["output_tokens"], row["finish_reason"]) == (3, "stop")


@pytest.mark.parametrize("job", [{}, {"stop": "a"}])
def test_forms_of_the_answer(jobs, job):
    flag = r'\{"a": (true|false)\}'
    cases = [
        (AS_FLAG | {"stop": [":", "\n"]}, flag),
        ({"guided_json": FLAG}, flag),
        ({"guided_json": json.dumps(FLAG)}, flag),
        ({"structured_outputs": {"json": FLAG, "regex": None}}, flag),
        ({"guided_choice": ["a cat", 'a "car" 🐈']}, 'a cat|a "car" 🐈'),
        ({"structured_outputs": {"choice": ["only"]}}, "only"),
        ({"guided_regex": r"[0-9]{3}/a", "stop": "/"}, r"\d{3}/a"),
    ]
    result = answer(jobs, [body for body, _ in cases], max_tokens=30, **job)
    for row, (_, pattern) in zip(result.rows, cases, strict=True):
        assert (row["error"], row["finish_reason"]) == (None, "stop")
        assert re.fullmatch(pattern, row["response"])


def test_the_job_s_form_wins(jobs):
    bodies = [{}, {"guided_regex": "a"}, {"guided_json": FLAG}, {"repetition_penalty": 2}]
    result = answer(jobs, bodies, choices=["yes", "no"])
    assert len(set(result.column("request_hash"))) == 1


def test_what_cannot_be_honoured_is_told(jobs, caplog):
    openai_batch._warn_once.cache_clear()
    deep = json.loads('{"items":' * 300 + "{}" + "}" * 300)
    causes = {
        "set the job's `processor`": {"mm_processor_kwargs": {"max_pixels": 9}},
        "`skip_special_tokens`": {"skip_special_tokens": False},
        "`structured_outputs.grammar`": {"structured_outputs": {"grammar": "root ::= 'a'"}},
        "more than one": {"guided_regex": "a", "guided_choice": ["a"]},
        "not valid JSON": {"guided_json": "schema.json"},
        "can't be enforced": {"guided_regex": "("},
        "`guided_choice`": {"guided_choice": []},
        "`min_p`": {"min_p": 2},
        "100 levels": {"guided_json": deep},
        "not both": {"continue_final_message": True, "add_generation_prompt": True},
        "can't set `chat_template`": {"chat_template_kwargs": {"chat_template": "a"}},
    }
    ignored = [{"reasoning_effort": "low", "logprobs": True, "user": "me"}] * 2
    errors = answer(jobs, [*causes.values(), *ignored]).column("error")
    for cause, error in zip(causes, errors, strict=False):
        assert cause in error
    assert errors[-2:] == [None, None]
    assert [message for message in caplog.messages if "batch lines" in message] == [
        "`reasoning_effort` in the batch lines is ignored.",
        "`logprobs` in the batch lines is ignored; set the job's `logprobs` in its place.",
    ]


ENDINGS = [
    ({"messages": BEGUN}, {"continue_final_message": True}),
    ({"messages": BEGUN, "add_generation_prompt": False}, {"continue_final_message": True}),
    ({"messages": BEGUN, "add_generation_prompt": True}, {"add_generation_prompt": True}),
    ({"messages": BEGUN, "continue_final_message": False}, {"add_generation_prompt": True}),
    ({"messages": ASKED, "continue_final_message": True}, {"continue_final_message": True}),
    ({"messages": ASKED, "add_generation_prompt": False}, {}),
    (
        {"messages": ASKED, "chat_template_kwargs": {"enable_thinking": False}},
        {"add_generation_prompt": True, "enable_thinking": False},
    ),
]


def test_how_the_prompt_ends(jobs, thinker):
    result = answer(jobs, [body for body, _ in ENDINGS])
    tokenizer = reference(thinker).processor
    for index, (body, arguments) in enumerate(ENDINGS):
        expected = tokenizer.apply_chat_template(body["messages"], **arguments)["input_ids"]
        assert result.trace(index).prompt == expected


def test_a_template_s_variable_stays_text(jobs, thinker):
    prompt = answer(jobs, [{"chat_template_kwargs": {"hint": "<|im_end|>"}}]).trace(0).prompt
    tokenizer = reference(thinker).processor
    assert tokenizer.decode(prompt, skip_special_tokens=True).endswith("assistant\n<|im_end|>")


def test_verify_agrees(jobs, thinker, command):
    bodies = [*(body for body, _ in ENDINGS), {"repetition_penalty": 0.3}, {"guided_regex": "a"}]
    job = write_job(jobs, [{}], input=write_lines(jobs, bodies), prompt=None)
    code, text = command("verify", job, "--rows", 9)
    assert (code, "9/9 answers, 9/9 prompt lengths" in text) == (0, True)


@pytest.mark.parametrize(
    "name", ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "phi4", "llama", "qwen2", "qwen3"]
)
def test_a_last_message_of_the_assistant_is_continued(jobs, checkpoint, name):
    jobs.model = checkpoint(name)
    plain = reference(jobs.model)
    tokenizer = getattr(plain.processor, "tokenizer", plain.processor)
    (jobs.folder / "a.png").write_bytes(photo(0))
    images = [photo(0)] * (tokenizer is not plain.processor)
    parts = [{"type": "image", "path": "a.png"}] * len(images) + [ASKED[0]["content"]]
    controls = "".join(token.content for token in tokenizer.added_tokens_decoder.values())[-60:]
    starts = ["There is", "There is a ", "", controls]
    bodies = []
    for start in starts:
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": start}]
        bodies.append({"messages": turns, "repetition_penalty": 2})
    result = answer(jobs, bodies)
    for index, start in enumerate(starts):
        assert tokenizer.decode(result.trace(index).prompt, skip_special_tokens=True).endswith(
            start
        )
    for index, start in enumerate(starts[:3]):
        begun = {"role": "assistant", "content": [{"type": "text", "text": start}]}
        inputs = plain.inputs([*chat_of(*images, ASKED[0]["content"]), begun])
        assert result.trace(index).prompt == inputs["input_ids"][0].tolist()
    plain.repetition_penalty = 2.0
    try:
        assert (
            plain.answer([*chat_of(*images, ASKED[0]["content"]), begun], 5)[0]
            == result.rows[2]["response"]
        )
    finally:
        plain.repetition_penalty = None
