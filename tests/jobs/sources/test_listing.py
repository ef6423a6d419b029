import os

import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.listing import list_input
from mmbatch.jobs.sources.open import open_rows
from tests.support.media import photo


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def listed(source):
    files, _ = list_input(str(source), None)
    return [str(file.name) for file in files]


def test_links_to_folders_are_followed_once(tmp_path):
    touch(tmp_path, "in/a/1.png", "elsewhere/2.png")
    (tmp_path / "in" / "b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in" / "a" / "loop").symlink_to(tmp_path / "in")
    assert listed(tmp_path / "in") == ["a/1.png", "b/2.png"]


def test_brackets_in_a_folders_name_are_no_glob(tmp_path):
    touch(tmp_path, "trip [1]/a.csv", "trip 1/b.csv")
    assert listed(tmp_path / "trip [1]" / "*.csv") == ["a.csv"]


def test_an_unreadable_folder_is_refused_unless_it_is_hidden(tmp_path, monkeypatch):
    scandir = os.scandir

    def guarded(path):  # permissions don't hold for root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    touch(tmp_path, "a.png", ".locked/b.png")
    monkeypatch.setattr(os, "scandir", guarded)
    assert listed(tmp_path) == ["a.png"]
    touch(tmp_path, "locked/c.png")
    with pytest.raises(JobError, match="locked can't be read: Permission denied"):
        listed(tmp_path)


def test_a_pipe_among_media_is_left_out(tmp_path):
    (tmp_path / "a.png").write_bytes(photo(0))
    os.mkfifo(tmp_path / "log.pipe")
    (batch,) = open_rows(str(tmp_path), wanted=["image"]).batches(["path"])
    assert batch["path"].to_pylist() == ["a.png"]
