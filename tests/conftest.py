import pytest

from mmbatch.pipeline.engine import engine
from tests.support import tiny
from tests.support.jobs import Jobs


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return tiny.smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def jobs(tmp_path, smolvlm, monkeypatch):
    jobs, sample = Jobs(tmp_path, smolvlm), engine.sample

    def recording(logits, sequences, *settings):
        before = logits.clone()
        tokens = sample(logits, sequences, *settings)
        jobs.record(sequences, before, tokens)
        return tokens

    monkeypatch.setattr(engine, "sample", recording)
    return jobs
