"""The short form of the crash check in `make bench-scale`."""

import uuid

import pytest

from tests.support.crashes import check_crashes


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize(("kind", "seed"), [("disk", 0), ("object store", 1)])
def test_no_crash_loses_or_doubles_a_row(tmp_path, kind, seed):
    root = tmp_path if kind == "disk" else f"memory://{uuid.uuid4().hex}"
    counts = check_crashes(root, 25, seed)
    assert counts["crashes"] == 25
    assert counts["crashes_in_merges"] >= 3
