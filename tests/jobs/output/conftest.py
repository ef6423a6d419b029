import os

import pytest

from mmbatch.jobs.output import writer


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "PART_ROWS", 6)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
