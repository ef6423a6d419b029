import pytest

from mmbatch.jobs.scan.fetch import hosts
from tests.support.web import Site, serving


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def site():
    with serving(server=Site()) as running:
        yield running


@pytest.fixture
def other_site():
    with serving(server=Site()) as running:
        yield running


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(hosts, "FIRST_PAUSE_SECONDS", 0.005)
