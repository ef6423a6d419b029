import json
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from tests.support.jobs import questions


def expected_token(logits, prompt, output, keys):
    penalise = RepetitionPenaltyLogitsProcessor(keys.get("repetition_penalty", 1.0))
    scores = penalise(torch.tensor([prompt + output]), logits[None])[0]
    for token, count in Counter(output).items():
        scores[token] -= count * keys.get("frequency_penalty", 0) + keys.get("presence_penalty", 0)
    return int(scores.argmax())


PENALTIES = [
    {"frequency_penalty": -0.4},
    {"presence_penalty": 1.5},
    {"repetition_penalty": 0.8, "frequency_penalty": 0.3, "presence_penalty": -1.0},
]


def assert_follows(trace, keys):
    steps = list(enumerate(trace.logits))
    expected = [expected_token(row, trace.prompt, trace.output[:n], keys) for n, row in steps]
    assert trace.output == expected
    assert expected != [int(row.argmax()) for _, row in steps]


@pytest.mark.parametrize("keys", PENALTIES)
def test_a_job_s_penalties(jobs, keys):
    result = jobs.run(questions(1, 2), max_tokens=40, **keys)
    assert_follows(result.trace(1), keys)


def test_each_line_has_its_own(jobs, caplog):
    messages = [{"role": "user", "content": "Why?"}]
    bodies = [*PENALTIES, {}, {"frequency_penalty": 0, "loops": "keep"}, {"presence_penalty": 3}]
    lines = [json.dumps({"custom_id": "a", "body": {"messages": messages} | one}) for one in bodies]
    (jobs.folder / "in.jsonl").write_text("\n".join(lines))
    result = jobs.run(jobs.folder / "in.jsonl", prompt=None, max_tokens=40)
    for index, keys in enumerate(PENALTIES):
        assert_follows(result.trace(index), keys)
    assert result.rows[3]["request_hash"] == result.rows[4]["request_hash"]
    assert "`presence_penalty` in its body is wrong" in result.rows[5]["error"]


def test_a_penalty_of_one_turns_the_model_s_off(jobs, checkpoint):
    job = {"model": checkpoint("qwen2_vl"), "max_tokens": 40}
    assert_follows(jobs.run(questions(1, 1), **job).trace(0), {"repetition_penalty": 1.3})
    trace = jobs.run(questions(1, 1), **job, repetition_penalty=1).trace(0)
    assert trace.output == [int(row.argmax()) for row in trace.logits]


def test_min_p(jobs):
    trace = jobs.run(questions(1, 1), max_tokens=40, temperature=2.0, min_p=0.6).trace(0)
    allowed = MinPLogitsWarper(0.6)(None, torch.stack(trace.logits) / 2).isfinite()
    assert allowed[range(len(trace.output)), trace.output].all()
    assert trace.output != [int(row.argmax()) for row in trace.logits]


def test_keys_without_effect_change_no_hash(jobs):
    def hashes(**keys):
        return jobs.run(questions(1, 1), **keys).column("request_hash")

    assert hashes(min_p=0.5, loops="keep", chat_template_kwargs={}) == hashes()
    assert hashes(choices=["a", "b"], loops="retry", presence_penalty=1) == hashes(
        choices=["a", "b"]
    )
    assert hashes(presence_penalty=1) != hashes()
