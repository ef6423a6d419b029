"""What is asked of a server, and what is made of its reply."""

import io
import json

import pyarrow as pa
import pytest
from PIL import Image

from tests.support.media import photo
from tests.support.mock_server import completion, error

SCHEMA = {
    "type": "object",
    "properties": {"count": {"type": "integer", "maximum": 5}},
    "required": ["count"],
}


def test_equal_requests_are_sent_once_with_only_the_keys_that_are_set(serve, ask):
    server = serve()
    result = ask(server, ["a b", "a b"], system="Be brief.", stop=[" B"], max_tokens=7)
    assert [asked.body for asked in server.asked] == [
        {
            "model": "org/served",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "a b"},
            ],
            "temperature": 0,
            "max_tokens": 7,
            "stop": [" B"],
        }
    ]
    assert result.column("response") == ["A", "A"]
    report = result.report
    assert (report["backend"], report["prompt_tokens"], report["prefill_tokens"]) == (
        "server",
        20,
        6,
    )


def test_sampled_rows_have_their_own_seeds_in_every_run(serve, ask):
    server = serve()
    for _ in range(2):
        ask(server, ["a", "a"], temperature=0.5, top_k=3)
    assert len({asked.body["seed"] for asked in server.asked}) == 2
    assert {asked.body["top_k"] for asked in server.asked} == {3}


def test_a_batch_lines_own_keys_are_sent(serve, ask, tmp_path):
    keys = {"repetition_penalty": 1.1, "chat_template_kwargs": {"enable_thinking": False}}
    body = {"messages": [{"role": "user", "content": "a"}], **keys}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    server = serve()
    assert ask(server, tmp_path / "in.jsonl").column("response") == ["A"]
    assert keys.items() <= server.asked[0].body.items()


@pytest.mark.parametrize(
    ("choices", "reply", "response", "scores"),
    [
        ("yes,no", completion("No", {"No": 0.4, " yes": 0.3, "Yes": 0.3}), "yes", [0.6, 0.4]),
        ("yes,no", completion("The", {"The": 0.6, "No": 0.3, "yes": 0.1}), "no", [0.25, 0.75]),
        ("yes,no", completion("**No", {"**": 1}, {"No": 0.9, "Yes": 0.1}), "no", [0.1, 0.9]),
        (
            "cat,cat food,dog",
            completion("cat food", {"cat": 0.8, "do": 0.2}, {" food": 0.75, ".": 0.25}),
            "cat food",
            [0.2, 0.6, 0.2],
        ),
        ("red car,red bus,ant", completion("ant", {"ant": 0.6, "red": 0.4}), "ant", None),
        ("ant,bee", completion("A dog", {"A": 0.9, "The": 0.1}, {" dog": 1}), None, None),
        ("yes,no", completion("<think>", {"<think>": 1, "no": 1e-9}), None, None),
        ("yes,no", completion(" Yes."), "yes", None),
        ("a,A", completion("A"), "A", None),
        ("yes,no", completion("Nobody knows"), None, None),
    ],
)
def test_choices(serve, ask, choices, reply, response, scores):
    (row,) = ask(serve(lambda asked: reply), ["a"], choices=choices.split(",")).rows
    assert row["response"] == response
    assert bool(row["error"]) == (response is None)
    if scores:
        assert list(row["response_scores"].values()) == pytest.approx(scores)
    else:
        assert row["response_scores"] is None


def test_choices_do_without_logprobs_where_they_are_refused(serve, ask):
    refusal = error(400, "logprobs are not supported")
    server = serve(lambda asked: refusal if "logprobs" in asked.body else completion("no"))
    result = ask({"url": server.url, "connections": 1}, ["a", "b"], choices=["yes", "no"])
    assert result.column("response") == ["no", "no"]
    assert len(server.asked) == 3


def test_answers_are_checked_against_the_schema(serve, ask):
    texts = ['{"count": 2}', '```json\n{"count": 3}\n```', '{"count": 9}', "{}", "two", "NaN"]
    server = serve(lambda asked: completion(asked.text))
    result = ask(server, texts, schema=SCHEMA)
    assert server.asked[0].body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert result.column("response") == [{"count": 2}, {"count": 3}, None, None, None, None]
    assert "$.count: 9 is greater than the maximum of 5" in result.rows[2]["error"]


def test_the_ways_in_which_an_answer_ends(serve, ask):
    replies = {
        "a": completion("cut", {"cut": 1}, finish_reason="length"),
        "b": completion("4", reasoning_content="2 + 2"),
        "c": completion("half", finish_reason="content_filter"),
        "d": completion(None, refusal="I won't"),
        "e": completion("half an emoji \ud83d"),
    }
    result = ask(serve(lambda asked: replies[asked.text]), list(replies), logprobs=True)
    assert result.column("response")[:4] == ["cut", "<think>\n2 + 2\n</think>\n\n4", None, None]
    assert result.column("finish_reason") == ["length", "stop", "error", "error", "stop"]
    assert result.rows[4]["response"] == "half an emoji \ufffd"
    assert result.column("response_logprobs")[:2] == [[0.0], None]


@pytest.mark.parametrize(
    "reply", [completion("<think>Hm.</think>\nno"), completion("no", reasoning_content="Hm.")]
)
@pytest.mark.parametrize("form", [{}, {"choices": ["yes", "no"]}])
def test_reasoning_gets_its_own_column(serve, ask, reply, form):
    server = serve(lambda asked: reply)
    (row,) = ask(server, ["a"], reasoning="separate", max_tokens=50, **form).rows
    assert (row["response"], row["response_reasoning"]) == ("no", "Hm.")
    assert server.asked[0].body["max_tokens"] >= 50


def test_a_loop_is_cut_or_asked_again(serve, ask):
    stuck = "A cat and a dog. " * 100

    def reply(asked):
        is_free = asked.text == "a" and asked.body["temperature"] > 0.5
        return completion("Fine.") if is_free else completion(stuck, finish_reason="length")

    server = serve(reply)
    assert ask(server, ["a"]).column("response") == [stuck.strip()]
    assert ask(server, ["a"], loops="stop").column("finish_reason") == ["repetition"]
    freed, kept = ask(server, ["a", "b"], loops="retry").rows
    assert (freed["response"], freed["finish_reason"]) == ("Fine.", "stop")
    assert kept["finish_reason"] == "repetition"
    assert stuck.startswith(kept["response"])
    assert len(kept["response"]) < 200


def test_penalties_are_sent_and_images_kept_within_max_pixels(serve, ask):
    server = serve()
    keys = {"frequency_penalty": 0.5, "presence_penalty": 0.1, "repetition_penalty": 1.2}
    rows = pa.table({"image": [photo(0)]})
    ask(server, rows, prompt="{image}Why?", image={"max_pixels": 32 * 24}, **keys)
    assert keys.items() <= server.asked[0].body.items()
    assert Image.open(io.BytesIO(server.asked[0].files[0])).size == (32, 24)
