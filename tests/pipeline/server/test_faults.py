"""A server that is busy, broken, gone or unfriendly."""

import itertools
import logging
import threading

import pytest

from mmbatch import JobError, RunError
from mmbatch.pipeline.server.routing import Router
from tests.support.jobs import questions, read_output
from tests.support.mock_server import DROP, completion, echo, error

ROWS = [f"row {number}" for number in range(24)]
ANSWERS = [row.upper() for row in ROWS]
KEY = "sk-made-up-for-this-test"
FAULTS = [error(429), error(500), error(503), DROP, (200, b"<html>"), (200, {"choices": []})]


@pytest.mark.parametrize("fault", FAULTS)
def test_an_outage_that_ends_fails_no_row(serve, ask, fault):
    count = itertools.count()
    server = serve(lambda asked: fault if next(count) < 8 else echo(asked))
    result = ask({"url": server.url, "connections": 1}, ROWS[:3])
    assert result.column("response") == ANSWERS[:3]


@pytest.mark.parametrize("status", [400, 413, 422, 403, 500])
@pytest.mark.parametrize("rows", [ROWS, ["row 7"]], ids=["among others", "alone"])
def test_a_row_that_the_server_refuses_fails_alone(serve, ask, status, rows):
    server = serve(lambda asked: error(status, "too odd") if asked.text == "row 7" else echo(asked))
    failed = [row for row in ask(server, rows).rows if row["error"]]
    assert [row["question"] for row in failed] == ["row 7"]
    assert f"HTTP {status}: too odd" in failed[0]["error"]
    assert server.texts.count("row 7") == (6 if status == 500 else 1)


def test_a_row_that_gets_no_reply_fails_alone(serve, ask):
    ended = threading.Event()
    server = serve(lambda asked: ended.wait() if asked.text == "row 1" else echo(asked))
    result = ask({"url": server.url, "request_seconds": 0.5}, ROWS[:2])
    ended.set()
    assert result.column("response") == ["ROW 0", None]
    assert "server.request_seconds" in result.rows[1]["error"]


def test_a_long_outage_ends_the_run_and_the_next_goes_on(serve, ask, tmp_path):
    count = itertools.count()
    server = serve(lambda asked: echo(asked) if next(count) < 10 else error(502, "gone"))
    settings = {"url": server.url, "connections": 2, "outage_seconds": 0.5}
    with pytest.raises(RunError, match=r"outage_seconds.*HTTP 502: gone"):
        ask(settings, ROWS, output=tmp_path / "out")
    assert [row["error"] for row in read_output(tmp_path / "out")] == [None] * 10
    other = serve()
    assert ask(other, ROWS, output=tmp_path / "out").column("response") == ANSWERS
    assert len(other.asked) == 14


def test_rows_that_share_a_photo_go_to_one_url_and_together(serve, ask):
    servers = [serve(), serve()]
    ask({"url": [server.url for server in servers], "connections": 1}, questions(8, 4))
    runs = []
    for server in servers:
        assert server.asked
        assert server.most_open == 1
        runs += [files for files, _ in itertools.groupby(asked.files for asked in server.asked)]
    assert len(runs) == 8


def test_a_shared_system_prompt_does_not_leave_a_url_idle(serve, ask):
    servers = [serve(), serve()]
    ask([server.url for server in servers], ROWS, system="Be brief. " * 500)
    assert all(server.asked for server in servers)


def test_the_server_is_kept_full_and_not_flooded(serve, ask):
    full = threading.Barrier(6)

    def reply(asked):
        full.wait(20)
        return echo(asked)

    server = serve(reply)
    assert ask({"url": server.url, "connections": 6}, questions(6, 4)).report["rows_failed"] == 0
    assert (server.most_open, len(server.asked)) == (6, 24)


def test_a_url_that_dies_hands_its_rows_to_the_other(serve, ask):
    count = itertools.count()
    dying = serve(lambda asked: echo(asked) if next(count) < 2 else DROP)
    result = ask({"url": [dying.url, serve().url], "connections": 2}, questions(6, 4))
    assert result.column("response") == [text.upper() for text in result.column("question")]


def test_a_crowded_url_gets_the_pause_that_it_asks_for_and_half_the_requests():
    router = Router(1, 8)
    for number in range(20):
        router.add(number, bytes([number]))
    sent = list(iter(lambda: router.next_to_send(0.0), None))
    assert len(sent) == 8
    for endpoint, ticket in reversed(sent):
        router.pause(endpoint, 0.0, 1.0, 30.0, crowded=True)
        router.give_back(endpoint, ticket)
        endpoint.in_flight -= 1
    assert router.next_to_send(30.9) is None
    again = iter(lambda: router.next_to_send(31.0), None)
    assert [ticket.call for _, ticket in again] == [0, 1, 2, 3]


def test_a_bad_key_or_no_server_leaves_the_output_alone(serve, ask, tmp_path, monkeypatch):
    server = serve(key=KEY)
    settings = {"url": server.url, "api_key_env": "MY_KEY", "outage_seconds": 0.1}
    with pytest.raises(JobError, match="MY_KEY"):
        ask(settings, ROWS)
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    ask(settings, ROWS, output=tmp_path / "out")
    monkeypatch.setenv("MY_KEY", "sk-another-one")
    with pytest.raises(JobError, match=r"HTTP 401: wrong key: Bearer \[hidden\]"):
        ask(settings, ROWS, output=tmp_path / "out", overwrite=True)
    server.close()
    with pytest.raises(RunError, match="No server answers"):
        ask(settings, ROWS, output=tmp_path / "out", overwrite=True)
    assert [row["response"] for row in read_output(tmp_path / "out")] == ANSWERS


@pytest.mark.parametrize("status", [401, 404])
def test_a_denial_ends_the_run_at_once(serve, ask, status):
    server = serve(lambda asked: error(status, "no such thing"))
    with pytest.raises(RunError, match="no such thing"):
        ask({"url": server.url, "connections": 1}, ROWS)
    assert len(server.asked) <= 2


@pytest.mark.parametrize("status", [400, 404])
def test_a_wrong_name_refuses_the_job(serve, ask, status):
    with pytest.raises(JobError, match=r"no model org/typo\nCheck `model`"):
        ask(serve(lambda asked: error(status, "no model org/typo")), ROWS, model="org/typo")


def test_openais_key_goes_only_where_its_own_tools_would_send_it(serve, ask, monkeypatch):
    server = serve()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    ask(server, ROWS[:1])
    assert not {"authorization", "openai-organization"} & server.asked[0].headers.keys()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    ask(server, ROWS[:1])
    assert server.asked[1].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("has_key", [True, False])
def test_secrets_that_the_server_echoes_are_shown_nowhere(
    serve, ask, command, tmp_path, monkeypatch, caplog, has_key
):
    def reply(asked):
        words = f"{'x' * 320} {asked.headers['authorization']} {asked.path} pass/word"
        return {"a": error(400, words), "b": error(500, words)}.get(asked.text, completion(words))

    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_KEY", KEY)
    server = serve(reply)
    url = server.url.replace("//", "//me:pass%2Fword@") + "?token=t0psecret"
    settings = {"url": url, "api_key_env": "MY_KEY" if has_key else None}
    out = tmp_path / "out"
    result = ask(settings, ["a", "b", "c"], output=out, choices=["yes", "no"])
    assert server.asked[0].path == "/v1/chat/completions?token=t0psecret"
    assert all("[hidden]" in cause for cause in result.column("error"))
    assert command("report", out)[0] == 0
    files = [file.read_bytes() for file in out.rglob("*") if file.is_file()]
    shown = f"{result.rows} {caplog.text} {files}"
    login = server.asked[0].headers["authorization"].split()[1]
    for secret in (login[:10], "t0psecret", "pass/word", "pass%2Fword"):
        assert secret not in shown
