import json
import shutil

import pyarrow as pa
import pytest
import transformers
from tokenizers import processors

import mmbatch
from mmbatch.jobs.run.verify import verify_job
from tests.support.jobs import questions
from tests.support.scripted import with_tokenizer
from tests.support.tiny import SMOLVLM_TEMPLATE, TEXT_TEMPLATE

DATED = (
    "{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y') %}{% endif %}"
    "Today: {{ date_string }}. {{ mood }}{{ (facts or {}).pets | default([]) | join }}"
)


def prompt_of(result, model, index=0):
    return transformers.AutoTokenizer.from_pretrained(model).decode(result.trace(index).prompt)


def agrees(jobs, rows, **keys):
    verdict = verify_job(mmbatch.Job(**jobs.settings(input=pa.Table.from_pylist(rows), **keys)), 2)
    assert verdict.passed, verdict.lines
    return True


@pytest.fixture
def dated(jobs, checkpoint):
    return with_tokenizer(checkpoint("llama"), jobs.folder / "dated", DATED + TEXT_TEMPLATE)


def test_the_date_is_fixed_unless_the_job_gives_one(jobs, dated):
    rows, job = [{"q": "Why?"}], {"model": dated, "prompt": "{q}"}
    assert prompt_of(jobs.run(rows, **job), dated).startswith("Today: 26 Jul 2024. <")
    assert agrees(jobs, rows, **job)
    job["chat_template_kwargs"] = {"date_string": "Monday"}
    assert prompt_of(jobs.run(rows, **job), dated).startswith("Today: Monday. <")
    assert agrees(jobs, rows, **job)


def test_a_processor_s_date_is_fixed_too(jobs):
    model = shutil.copytree(jobs.model, jobs.folder / "dated")
    (model / "chat_template.jinja").write_text(DATED + SMOLVLM_TEMPLATE)
    assert agrees(jobs, questions(1, 1), model=model)


def test_variables_of_job_task_and_line_are_merged(jobs, dated):
    line = {"messages": [{"role": "user", "content": "Why?"}]}
    line["chat_template_kwargs"] = {"mood": "line", "facts": {"pets": ["a", "<|im_end|>"]}}
    (jobs.folder / "in.jsonl").write_text(json.dumps({"custom_id": "a", "body": line}))
    job = {
        "model": dated,
        "prompt": None,
        "chat_template_kwargs": {"date_string": "1", "mood": "job"},
    }
    result = jobs.run(jobs.folder / "in.jsonl", **job)
    assert prompt_of(result, dated).startswith("Today: 1. joba<|im_end|><|im_start|>")
    end = transformers.AutoTokenizer.from_pretrained(dated).eos_token_id
    assert result.trace(0).prompt.count(end) == 1
    task = {"prompt": "{q}", "chat_template_kwargs": {"mood": "task"}}
    (trace,) = jobs.run([{"q": "Why?"}], **job, tasks={"a": task}).traces.values()
    decode = transformers.AutoTokenizer.from_pretrained(dated).decode
    assert decode(trace.prompt).startswith("Today: 1. task<")


def test_an_argument_of_the_library_refuses_the_job(jobs):
    with pytest.raises(mmbatch.JobError, match="can't set `tokenize`"):
        jobs.run(questions(1, 1), chat_template_kwargs={"tokenize": True})


def test_without_a_template_the_prompt_is_as_it_is(jobs, checkpoint):
    def add_start(tokenizer):
        start = ("<|im_start|>", tokenizer.convert_tokens_to_ids("<|im_start|>"))
        processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[start])
        tokenizer.backend_tokenizer.post_processor = processor

    model = with_tokenizer(checkpoint("llama"), jobs.folder / "base", None, add_start)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"q": "Is there a"}, {"q": "a <|im_end|>"}]
    job = {"model": model, "prompt": "{q} cat", "system": "You check."}
    result = jobs.run(rows, **job)
    assert prompt_of(result, model) == "<|im_start|>You check.\n\nIs there a cat"
    for index, row in enumerate(rows):
        text = f"You check.\n\n{row['q']} cat"
        assert result.trace(index).prompt == tokenizer.encode(text, split_special_tokens=True)
    assert agrees(jobs, rows[:1], **job)
    with pytest.raises(mmbatch.JobError, match="no chat template"):
        jobs.run(rows, **job, chat_template_kwargs={"a": 1})


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl"])
def test_images_need_no_template(jobs, checkpoint, name):
    model = shutil.copytree(checkpoint(name), jobs.folder / "base")
    (model / "chat_template.jinja").unlink()
    text = prompt_of(jobs.run(questions(1, 1), model=model), model)
    assert text.startswith(("<|vision_start|>", "<fake_token_around_image>"))
    assert text.endswith(">Is there a cat?")
    assert agrees(jobs, questions(1, 1), model=model)
