import os
import re
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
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


def paths_read(source):
    rows = open_rows(str(source), wanted=["image"])
    return pa.Table.from_batches(rows.batches(["path"]))["path"].to_pylist()


@pytest.mark.parametrize("form", ["{}", "{}/*", "{}/**/*.jpg", "file://{}"])
def test_what_systems_leave_is_skipped(tmp_path, caplog, form):
    folders = ["@eaDir/a.jpg", "#recycle", "@Recycle", "$RECYCLE.BIN/S-1", "$Recycle.Bin"]
    folders += ["System Volume Information", "__MACOSX", "lost+found", "_temporary/0", "b/@eaDir"]
    touch(tmp_path, *(f"{folder}/x.jpg" for folder in folders), "Thumbs.db", "~$a.csv", "~$a.jpg")
    touch(tmp_path, "desktop.ini", "a.jpg:Zone.Identifier")
    photos = ["#1/a.jpg", "@home/a.jpg", "a.jpg", "recycler/a.jpg"]
    touch(tmp_path, *photos)
    assert paths_read(form.format(tmp_path)) == photos
    assert not caplog.text


def test_unless_the_user_names_it(tmp_path):
    touch(tmp_path, "a/#recycle/x.jpg", "a/#recycle/@eaDir/y.jpg")
    assert paths_read(tmp_path / "a" / "#recycle") == ["x.jpg"]
    assert paths_read(tmp_path / "a" / "#recycle" / "x.jpg") == ["x.jpg"]
    assert paths_read(tmp_path / "*" / "#recycle" / "*") == ["a/#recycle/x.jpg"]


@pytest.mark.parametrize("photos", [["0/a.jpg", "1/b.jpg"], ["0/a.JPG", "1/b.png", "c.webp"]])
def test_photos_beside_parquet_are_chosen_by_the_glob_that_is_offered(tmp_path, photos):
    touch(tmp_path, *photos, "0/a.txt", "0/a.json", "0_stats.json")
    pq.write_table(pa.table({"key": ["a"]}), tmp_path / "all.parquet")
    with pytest.raises(JobError, match="no column 'image', only key") as refusal:
        paths_read(tmp_path)
    assert paths_read(re.search("--input '(.*?)'", str(refusal.value))[1]) == photos
    assert open_rows(str(tmp_path), wanted=["key"]).schema.names == ["key"]


@pytest.mark.parametrize("name", ["a.tar", "a.TAR.GZ", "a.tgz", "a.csv.zip", "a.7z", "a.7z.001"])
def test_an_archive_is_named_as_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(photo(0))  # whatever it starts with
    for source in (tmp_path / name, tmp_path, tmp_path / "a*"):
        cause = "is cut short or damaged" if name[2] in "tT" else "is an archive.*Unpack"
        with pytest.raises(JobError, match=f"{name} {cause}"):
            paths_read(source)


def test_archives_by_content_and_beside_other_files(tmp_path, caplog):
    (tmp_path / "a.png").write_bytes(photo(0))
    with tarfile.open(tmp_path / "one", "w") as tar, zipfile.ZipFile(tmp_path / "two", "w") as zip:
        tar.add(tmp_path / "a.png", "a.png")
        zip.write(tmp_path / "a.png", "a.png")
    assert open_rows(str(tmp_path / "one")).schema.names == ["key", "image"]
    with pytest.raises(JobError, match="is an archive"):
        paths_read(tmp_path / "two")
    (tmp_path / "one").rename(tmp_path / "one.tar")
    (tmp_path / "two").unlink()
    assert paths_read(tmp_path) == ["a.png"]
    assert "one.tar can be read as WebDataset shards only by themselves" in caplog.text
    (tmp_path / "a.png").unlink()
    pq.write_table(pa.table({"key": ["a"]}), tmp_path / "0.parquet")
    with pytest.raises(JobError, match=r"no column 'image'.*such as '\*\.tar'"):
        paths_read(tmp_path)
