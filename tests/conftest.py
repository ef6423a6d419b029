import functools
import signal
import sys
from contextlib import closing

import pytest
from huggingface_hub import constants

from mmbatch.jobs import cli
from mmbatch.models.kernels import selection
from mmbatch.models.kernels.native import build
from mmbatch.pipeline.engine.sampler import Sampler
from tests.support import tiny
from tests.support.hosts import DescribedHost
from tests.support.jobs import Jobs
from tests.support.processes import Background


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch, kernels):
    """Runs note their rates there. Downloaded models and compiled kernels are shared."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "mmbatch").mkdir()
    (cache / "mmbatch" / "kernels").symlink_to(kernels)
    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The tiny checkpoint that a function of `tiny` builds, by its name."""
    return functools.cache(lambda name: getattr(tiny, name)(tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smolvlm(checkpoint):
    return checkpoint("smolvlm")


@pytest.fixture
def jobs(tmp_path, smolvlm, monkeypatch):
    jobs, sample = Jobs(tmp_path, smolvlm), Sampler.start

    def recording(self, logits, sequences):
        before = logits.clone()
        picks = sample(self, logits, sequences)
        jobs.record(sequences, before, picks.tokens.tolist())
        return picks

    monkeypatch.setattr(Sampler, "start", recording)
    return jobs


@pytest.fixture
def no_fallback(caplog):
    """Fails a test whose answers are right only because a broken kernel was passed over."""
    build.compiled()  # raises if a compiler is present and can't build them
    selection.passes_check.cache_clear()
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in messages if "failed its check" in message]


@pytest.fixture(params=["fast", "portable"])
def kernel_set(request, monkeypatch, no_fallback):
    """Runs a test on this machine's kernels, and again on the portable ones."""
    if request.param == "portable":
        monkeypatch.setenv("MMBATCH_KERNELS", "portable")
    else:
        monkeypatch.delenv("MMBATCH_KERNELS", raising=False)
    return request.param


@pytest.fixture
def described(tmp_path, monkeypatch):
    return DescribedHost(tmp_path / "root", monkeypatch)


@pytest.fixture
def background():
    with closing(Background()) as processes:
        yield processes


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `mmbatch` in this process. Gives its exit code and all that it printed."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["mmbatch", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *args: None)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return call
