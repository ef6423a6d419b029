"""Whole commands with a server."""

import itertools
import json
import os
import socket
import sys
import threading

import pytest

from mmbatch.jobs.spec.load import load_job
from tests.support.jobs import questions, read_output
from tests.support.mock_server import DROP, completion, echo
from tests.support.processes import COMMAND, wait_until, with_startup_code

NO_TORCH = "import sys; sys.modules.update(torch=None, transformers=None)"


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "in.csv").write_text("question\n" + "".join(f"row {n}\n" for n in range(40)))
    job = {"input": tmp_path / "in.csv", "output": tmp_path / "out", "prompt": "{question}"}
    return ["--model=./served", *(f"--{key}={value}" for key, value in job.items())]


def test_a_killed_run_resumes_and_no_process_needs_torch(serve, flags, background, tmp_path):
    count = itertools.count()
    killed = threading.Event()

    def reply(asked):
        if next(count) < 20:
            return echo(asked)
        killed.wait()
        return DROP

    environment = with_startup_code(tmp_path / "site", NO_TORCH)
    command = [*COMMAND, "run", *flags, "--set=commit_seconds=0", "--server"]
    run = background.start(*command, serve(reply).url, env=environment)
    out = tmp_path / "out"
    wait_until(lambda: list(out.glob("part-*.parquet")) and len(read_output(out)) == 20)
    run.kill()
    run.wait()
    killed.set()
    committed = {row["question"] for row in read_output(out)}

    server = serve()
    assert background.start(*command, server.url, env=environment).wait() == 0
    assert sorted([*committed, *server.texts]) == sorted(f"row {n}" for n in range(40))
    assert [row["response"] for row in read_output(out)] == [f"ROW {n}" for n in range(40)]


def test_flags_and_the_summary(serve, flags, command, tmp_path):
    server = serve(lambda asked: completion("no"))
    flags += ["--set=server.connections=1", "--server", server.url, "--scheduler=inline"]
    status, printed = command("run", *flags, "--choices", "yes, no", "--max-tokens=9")
    assert status == 0
    assert f"Model:   ./served, on the server at {server.url}" in printed
    job = json.loads((tmp_path / "out/_mmbatch/report.json").read_text())["job"]
    assert (job["choices"], job["max_tokens"]) == (["yes", "no"], 9)
    assert (server.most_open, server.asked[0].body["model"]) == (1, "./served")
    assert command("report", tmp_path / "out")[0] == 0
    assert "row 0" in (tmp_path / "out/_mmbatch/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan"], "count its tokens"),
        (["verify"], "needs the weights"),
        (["encode"], "embeddings"),
        (["run", "--precision=int8"], "`precision` has no effect"),
        (["run", "--set=adapter=a/b"], "`adapter` has no effect"),
        (["run", "--set=server.conections=2"], "Did you mean 'connections'"),
        (["run", "--set=server.api_key_env=sk-hunter2"], "and not the key"),
        (["run", "--server=me:hunter2@localhost"], "give a base URL"),
    ],
)
def test_refusals(serve, flags, command, arguments, words):
    status, printed = command(*arguments, *flags, "--server", serve().url)
    assert status == 2
    assert words in printed
    assert "hunter2" not in printed


def test_a_url_from_a_flag_keeps_the_files_other_keys():
    job = {"input": "a", "model": "m", "server": {"url": "http://a/v1", "connections": 3}}
    server = load_job(job, {"server": "http://b/v1"}).server
    assert (server.url, server.connections) == (["http://b/v1"], 3)


def test_a_hash_holds_the_models_name_and_not_the_url(serve, ask):
    hashes = [
        ask(serve(), ["a"], **keys).rows[0]["request_hash"]
        for keys in ({}, {"backend": "server"}, {"model": "another"})
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_transformers_serve_gives_the_engines_answers(jobs, ask, smolvlm, background):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    program = [sys.executable, "-m", "transformers.cli.transformers"]
    options = ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    server = background.start(*program, "serve", smolvlm, *options, env=environment)
    expected = jobs.run(questions(2, 2))

    def is_listening():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
    url = f"http://127.0.0.1:{port}"
    result = ask(url, questions(2, 2), model=smolvlm, max_tokens=5)
    for column in ("error", "prompt_tokens", "response"):
        assert result.column(column) == expected.column(column)
    refused = ask(url, questions(1, 1), model=smolvlm, temperature=1, top_k=2)
    assert "HTTP 422: Unexpected fields" in refused.rows[0]["error"]
