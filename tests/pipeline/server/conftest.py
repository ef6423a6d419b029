import itertools

import pyarrow as pa
import pytest

import mmbatch
from mmbatch.pipeline.server import routing
from tests.support.jobs import Result, read_output
from tests.support.mock_server import MockServer


@pytest.fixture
def serve():
    servers = []

    def start(*arguments, **options):
        servers.append(MockServer(*arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Runs a job in this process. A row that is text is the column `question`."""
    monkeypatch.setattr(routing, "FIRST_PAUSE", 0.002)
    numbers = itertools.count()

    def run(server, rows, **keys):
        if isinstance(rows, list):
            rows = [{"question": row} if isinstance(row, str) else row for row in rows]
            keys.setdefault("prompt", "".join(f"{{{name}}}" for name in rows[0]))
            rows = pa.Table.from_pylist(rows)
        job = {
            "input": rows,
            "output": tmp_path / f"served-{next(numbers)}",
            "model": "org/served",
            "server": server.url if isinstance(server, MockServer) else server,
            "scheduler": "inline",
            "progress": False,
            **keys,
        }
        return Result(mmbatch.run(job), read_output(job["output"]), {})

    return run
