"""The output folder on a local disk."""

import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from mmbatch import JobError, RunError
from mmbatch.jobs.output.folder import OutputFiles, open_output


def test_a_part_is_synced_inside_the_output_and_then_renamed(tmp_path, monkeypatch):
    steps = []
    replace = os.replace

    def note_sync(descriptor):
        steps.append(("sync", os.fstat(descriptor).st_ino))

    def note_rename(source, target):
        steps.append(("rename from", Path(source).parent, Path(source).read_bytes()))
        replace(source, target)

    with closing(open_output(tmp_path)) as folder:
        monkeypatch.setattr(os, "fsync", note_sync)
        monkeypatch.setattr(os, "replace", note_rename)
        folder.add_part(lambda stream: stream.write(b"rows"))
        (part,) = folder.parts()
    assert steps == [
        ("sync", (tmp_path / part).stat().st_ino),
        ("rename from", tmp_path / "_mmbatch", b"rows"),
        ("sync", tmp_path.stat().st_ino),
    ]


@pytest.mark.parametrize("name", ["a::b", "run[1]*", "a#b?c", "a%20b ", "~", "file:a"])
def test_a_local_name_is_no_url_and_no_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with closing(open_output(Path(name))) as folder:
        folder.add_part(lambda stream: stream.write(b"rows"))
        folder.set_aside(*folder.parts())
        (aside,) = folder.parts_set_aside()
        with folder.open(aside) as stream:
            assert stream.read() == (tmp_path / name / aside).read_bytes() == b"rows"
        folder.remove(aside)
    assert not (tmp_path / name / aside).exists()


LOSSES = {
    "deleted": shutil.rmtree,
    "moved": lambda out: out.rename(out.with_name("moved")),
    "only the lock": lambda out: (out / "_mmbatch" / "lock").unlink(),
}


@pytest.mark.parametrize("started_again", [False, True])
@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_run_that_has_lost_its_lock_changes_nothing(tmp_path, lose, started_again):
    def write(stream):
        stream.write(b"rows")

    out = tmp_path / "out"
    with closing(open_output(out)) as first, ExitStack() as others:
        first.add_part(write)
        (part,) = first.parts()
        lose(out)
        if started_again:
            second = others.enter_context(closing(open_output(out)))
            second.replace(part, write)
        before = sorted(tmp_path.rglob("*"))
        for change in (
            lambda: first.add_part(write),
            lambda: first.set_aside(part),
            lambda: first.remove(part),
            lambda: first.write_report("{}"),
            first.discard,
        ):
            with pytest.raises(RunError, match="has lost its lock on"):
                change()
        first.close()
        assert sorted(tmp_path.rglob("*")) == before
        if started_again:
            second.add_part(write)


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_lock_that_is_lost_while_a_part_is_written(tmp_path, lose):
    out = tmp_path / "out"
    with closing(open_output(out)) as folder, pytest.raises(RunError, match="lost its lock"):
        folder.add_part(lambda stream: lose(out))
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_file_is_no_output(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(JobError, match="Not a directory"):
        open_output(tmp_path / "out")
    with pytest.raises(RunError, match="Not a directory"):
        OutputFiles(tmp_path / "out").parts_set_aside()
