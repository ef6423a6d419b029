"""WebDataset shards, and folders whose files have metadata, sidecars or classes."""

import gzip
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.media import webdataset
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.sources.rows import PROBLEM
from tests.support.media import photo


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def samples(count, start=0):
    files = {}
    for number in range(start, start + count):
        files[f"{number:05}.png"] = photo(number)
        files[f"{number:05}.txt"] = f"photo {number}\n".encode()
        files[f"{number:05}.json"] = json.dumps({"caption": f"of {number}", "width": 64}).encode()
    return files


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def read(source, *names):
    rows = open_rows(str(source), None, names)
    return [row for batch in rows.batches(list(names)) for row in batch.to_pylist()]


def cells(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
def test_a_shard_has_a_row_for_each_sample(tmp_path, name):
    content = tar({"./._00000.png": b"litter", **samples(3), "00002.npy": b"\x93NUMPY\0"})
    write(tmp_path, {name: content if name == "a.tar" else gzip.compress(content)})
    assert open_rows(str(tmp_path)).schema.names == ["key", "txt", "json", "npy", "image"]
    rows = read(tmp_path, "key", "image", "txt", "caption", "width")
    assert cells(rows, "key", "txt", "caption", "width", PROBLEM) == [
        (f"0000{number}", f"photo {number}", f"of {number}", "64", None) for number in range(3)
    ]
    assert [row["image"]["bytes"] for row in rows] == list(map(photo, range(3)))


def test_a_sample_without_one_clear_image_fails_alone(tmp_path):
    files = {"a.txt": b"x", "b.jpg": b"1", "b.png": b"2", "c.depth.png": b"3", "c.jpg": b"4"}
    write(tmp_path, {"s.tar": tar(files)})
    first, second, third = read(tmp_path, "image")
    assert "has no image" in first[PROBLEM] and "both .jpg and .png" in second[PROBLEM]
    assert third["image"] == {"bytes": b"4", "path": "c.jpg"}
    assert read(tmp_path, "depth.png")[2]["depth.png"]["bytes"] == b"3"


@pytest.mark.parametrize("spare", [0, 100, 600])
def test_a_shard_that_is_cut_short_says_so_and_the_next_is_read(tmp_path, spare):
    content = tar(samples(3))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        cut = archive.getmember("00001.txt").offset + spare
    write(tmp_path, {"a.tar": content[:cut], "b.tar": tar(samples(1, 7))})
    for names in (["key"], ["key", "image", "txt"]):
        rows = read(tmp_path, *names)
        assert [row["key"] for row in rows] == ["00000", "00001", "00007"]
        assert ["a.tar is cut short" in (row[PROBLEM] or "") for row in rows] == [
            False,
            True,
            False,
        ]


def test_shards_are_answered_in_place_and_not_read_again(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "GROUP_BYTES", 8000)
    folder = write(tmp_path / "shards", {"0.tar": tar(samples(7)), "1.tar": tar(samples(2, 7))})
    job = {"prompt": "{image}{txt}", "output": tmp_path / "out", "scratch_size": 0}
    result = jobs.run(str(folder), **job)
    rows = [{"image": photo(number), "txt": f"photo {number}"} for number in range(9)]
    assert result.column("request_hash") == jobs.run(rows, prompt=job["prompt"]).column(
        "request_hash"
    )
    assert result.column("error") == [None] * 9
    assert list(result.rows[0])[:4] == ["row_index", "key", "txt", "json"]
    assert jobs.run(str(folder), **job).report["media_bytes_read"] == 0


@pytest.mark.parametrize("layout", ["files", "webdataset"])
def test_the_layouts_of_img2dataset(tmp_path, layout):
    files = {f"00000/{name}": content for name, content in samples(2).items()}
    write(tmp_path, files if layout == "files" else {"00000.tar": tar(samples(2))})
    write(tmp_path, {"00000_stats.json": "{}"})
    table = pa.table({"url": ["u0", "u1", "failed"], "caption": ["of 0", "of 1", "of 2"]})
    pq.write_table(table, tmp_path / "00000.parquet")
    rows = read(tmp_path, "image", "txt", "caption")
    assert cells(rows, "txt", "caption") == [("photo 0", "of 0"), ("photo 1", "of 1")]
    assert len(read(tmp_path, "image")) == 2
    assert len(read(tmp_path, "url")) == 3


def test_classes_and_sidecars_are_there_only_where_they_are_named(tmp_path, caplog):
    files = {name: photo(0) for name in ("cat/a.png", "cat/b.png", "cat/c.png", "dog/a.png")}
    files["cat/a.txt"] = "\ufeffcaf\xe9\r\nau lait\r\n"
    files["cat/b.png.txt"] = "caf\xe9".encode("utf-16")
    files["cat/c.txt"] = "caf\xe9".encode("cp1252")
    write(tmp_path, files)
    assert open_rows(str(tmp_path), None, ["image"]).schema.names == ["path", "image"]
    for source in (tmp_path, tmp_path / "*" / "*.png"):
        assert cells(read(source, "image", "folder", "txt"), "folder", "txt", PROBLEM) == [
            ("cat", "caf\xe9\nau lait", None),
            ("cat", "caf\xe9", None),
            ("cat", None, "cat/c.txt is not UTF-8 text"),
            ("dog", None, None),
        ]
    assert "'dog/a.png' has no .txt beside it" in caplog.text


LINES = [("a.png", "one"), ("./a.png", "two"), ("sub\\e\u0301.png", "three"), ("gone.png", "four")]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_metadata_is_joined_by_the_file_s_name(tmp_path, form, caplog):
    text = "file_name;question\n" + "".join(f"{name};{question}\n" for name, question in LINES)
    if form == "jsonl":
        text = "\n".join(json.dumps({"file_name": name, "question": one}) for name, one in LINES)
    photos = {f"train/{name}": photo(0) for name in ("a.png", "b.png", "sub/\xe9.png")}
    write(tmp_path, photos | {f"train/metadata.{form}": text})
    rows = read(tmp_path, "path", "image", "question")
    assert cells(rows, "path", "question") == [
        ("train/a.png", "one"),
        ("train/a.png", "two"),
        ("train/b.png", None),
        ("train/sub/\xe9.png", "three"),
        ("train/gone.png", "four"),
    ]
    assert [bool(row[PROBLEM]) for row in rows] == [False] * 4 + [True]
    assert "'train/b.png' has no line in the metadata" in caplog.text
    assert len(read(tmp_path, "file_name", "question")) == 4  # the table alone serves this job


def test_metadata_that_names_no_files_is_refused(tmp_path):
    write(tmp_path, {"a.png": photo(0), "metadata.csv": "id,question\n1,Why?\n"})
    with pytest.raises(JobError, match=r"metadata\.csv has no column 'file_name'"):
        read(tmp_path, "image", "question")


def test_a_stray_pdf_or_a_column_named_document_leaves_a_table_the_input(tmp_path):
    write(tmp_path, {"README.pdf": b"%PDF-1.4", "rows.csv": "image,document\nu.jpg,text\n"})
    assert cells(read(tmp_path, "image"), "image") == [("u.jpg",)]
    assert cells(read(tmp_path, "document"), "document") == [("text",)]
