"""What a column is taken for, and media that no prompt uses."""

import base64
import dataclasses
import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.run.preflight import check_job, open_input
from mmbatch.jobs.scan import modality_memo
from mmbatch.jobs.scan.columns import resolve_columns, unused_media
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.sources.rows import RowFile
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.task import Task
from tests.support.media import photo
from tests.support.scanning import scan

BASE64 = base64.b64encode(photo(0)).decode()
NOISE = random.Random(0).randbytes(600)
TEXTS = {
    "image_caption": "A cat",
    "video_title": "b'day party",
    "audio_transcript": "[music] Hello",
    "image_id": "dQw4w9WgXcQ",
    "text_in_image": "STOP",
    "num_images": 3,
    "has_image_url": "yes",
    "speech": "Four score",
    "price": 1.5,
    "box": [1, 2, 3, 4],
    "grid": [[0, 1], [1, 0]],
    "tags": ["a", "b"],
    "printed": "['a', 'b']",
    "pair": {"src": "Hello", "tgt": "Bonjour"},
    "post": {"image": "a.jpg", "caption": "A cat"},
    "words": [{"word": "a", "box": [1, 2, 3, 4]}] * 200,
    "json": json.dumps({"data": "x" * 50, "rate": 5}),
    "gene": "ACGTacgt" * 200,
    "digits": "1234567890" * 100,
    "hash": NOISE[:64].hex(),
    "key": base64.b64encode(NOISE[:64]).decode(),
    "share": "//server/share/recordings/2024/january/first/take",
    "lines": "Word1\nOther2\n" * 100,
    "tweet": repr("Café ☕ ".encode() * 40),
    "sum": "[1, 2, ..., 100]",
    "remark": "data: none, so far",
    "code": "array([1, 2, 3])",
}


def test_text_stays_text():
    for name, cell in TEXTS.items():
        found = scan({name: [cell]}, f"{{{name}}}")
        assert (found.kinds, found.parts, found.kept) == ({name: "text"}, [[str(cell)]], [name])
    assert scan({name: [cell] for name, cell in TEXTS.items()}, "?").kept == list(TEXTS)


@pytest.mark.parametrize(
    "name", ["image", "Images", "img_2", "imageUrl", "cover_photo_path", "wav"]
)
@pytest.mark.parametrize("cell", ["0017", 17])
def test_a_column_named_like_media_is_text_only_if_media_says_so(name, cell):
    with pytest.raises(JobError, match=f"named like media.*{name}: text"):
        scan({name: [cell]}, f"{{{name}}}")
    assert scan({name: [cell]}, f"{{{name}}}", media={name: "text"}).parts == [[str(cell)]]


def test_one_file_is_enough_in_a_column_named_like_media():
    found = scan({"image": ["missing", "pending", BASE64]}, "{image}")
    assert [error is None for error in found.errors] == [False, False, True]


UNREADABLE = {
    "base64": base64.b64encode(NOISE).decode(),
    "base64 in lines": base64.encodebytes(NOISE).decode(),
    "zip": "data:application/zip;base64,UEsDBA==",
    "hex": "\\x" + NOISE.hex(),
    "printed bytes": repr(NOISE),
    "cut-off bytes": repr(NOISE)[:-9],
    "cut-off list": repr([BASE64])[:-9],
    "embedding": [0.25] * 384,
    "embedding as JSON": json.dumps([0.25] * 384),
    "nested bytes": {"page": {"scan": photo(0)}},
    "nested base64": json.dumps({"question": "Why?", "scan": BASE64}),
}


@pytest.mark.parametrize("cell", UNREADABLE.values(), ids=UNREADABLE)
def test_a_column_without_readable_text_is_text_only_if_media_says_so(cell):
    with pytest.raises(JobError, match=r"The column 'x', of type .* holds .*x: text"):
        scan({"x": [cell]})
    assert scan({"x": [cell]}, media={"x": "text"}).parts == [[str(cell)]]


def test_such_a_cell_far_down_a_text_column_fails_alone():
    cells = [cell for cell in UNREADABLE.values() if isinstance(cell, str)]
    cells += [BASE64, f"data:image/png;base64,{BASE64}", photo(0).hex(), repr([BASE64])]
    cells += [base64.b64encode(b"GIF89a" + NOISE[:30]).decode()]
    errors = scan({"x": ["Why?"] * 600 + cells + ["How?"]}).errors
    assert [error is None for error in errors] == [True] * 600 + [False] * len(cells) + [True]
    assert all("taken for text; set media.x" in error for error in errors[600:-1])
    assert "base64" in scan({"x": [["a"]] * 600 + [["a", BASE64]]}).errors[-1]
    errors = scan({"x": [[0.5]] * 600 + [[0.5] * 600]}).errors
    assert errors[-2] is None
    assert "an array of numbers" in errors[-1]


@pytest.mark.parametrize("missing", [None, "", "[]", "NA"])
def test_a_column_whose_first_rows_are_missing(missing):
    found = scan({"x": [missing] * 600 + [BASE64]})
    assert (found.kinds, found.parts[-1], found.kept) == ({"x": "image"}, [photo(0)], [])


def test_an_empty_column_named_like_media_gets_a_warning(caplog):
    assert scan({"image": [None]}, "{image}Why?").parts == [["Why?"]]
    assert "'image' is empty" in caplog.text


@pytest.fixture
def check(smolvlm):
    return lambda source, **keys: check_job(Job(input=source, model=smolvlm, **keys), None)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "a.png").write_bytes(photo(0))
    return str(tmp_path / "photos")


@pytest.mark.parametrize("name", ["run", "plan", "encode"])
def test_a_folder_needs_its_column_in_the_prompt(command, photos, smolvlm, tmp_path, name):
    (tmp_path / "photos" / "labels.csv").write_text("id,label\n1,cat\n")
    flags = ["--input", photos, "--model", smolvlm, "--output", tmp_path / "out"]
    code, printed = command(name, *flags, "--prompt", "Describe it.")
    assert code == 2
    assert 'Write the prompt as "{image}Describe it."' in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("cell", [photo(0), "a.png", BASE64, [{"src": "a.png"}]], ids="1234")
def test_a_table_needs_its_media_in_the_prompt(check, cell):
    table = pa.table({"id": ["a"], "scan": [cell]})
    for source in (table, table.to_pandas(), datasets.Dataset(table)):
        with pytest.raises(JobError, match=r'"\{scan\}Why\?"'):
            check(source, prompt="Why?")


@pytest.mark.parametrize("tag", ["<image>", "{{image}}", "{{ image }}", "<|image_1|>"])
def test_another_tools_tag_is_refused_even_beside_a_column(check, tag):
    table = pa.table({"image": [photo(0)], "question": ["Why?"]})
    with pytest.raises(JobError, match=r'"See \{image\}: \{question\}"'):
        check(table, prompt=f"See {tag}: {{question}}")


def test_a_job_that_uses_other_columns_gets_a_warning(check, caplog):
    chat = [{"role": "user", "content": "Why?"}]
    table = pa.table({"image": [photo(0)], "question": ["Why?"], "chat": [chat]})
    check(table, prompt="{question}")
    check(table.rename_columns(["photo", "question", "chat"]), messages="chat")
    check(table, tasks={"seen": "{image}Why?", "blind": "Why?", "read": "{question}"})
    first, second, third = caplog.messages
    assert '"{image}{question}"' in first
    assert "'photo', which no prompt uses" in second
    assert "'blind' names no column" in third


def test_jobs_that_mean_it_get_no_word(check, photos, caplog):
    chat = [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]
    table = pa.table({"image": [photo(0)], "copy": [photo(0)], "text": ["a"], "chat": [chat]})
    check(table, prompt="{image}Why?")
    check(table, system="{image}", prompt="Why?")
    check(table, messages="chat")
    check(table, prompt="<image>{text}", media={"image": "text", "copy": "text"})
    check(photos, prompt="Why?", media={"image": "text"})
    check(pa.table({name: [cell] for name, cell in TEXTS.items()}), prompt="Why?")
    assert check(photos, prompt="{path}Why?").columns.kinds == {"path": "image"}
    assert caplog.messages == []


def test_an_unused_column_is_read_only_at_its_top():
    rows = open_rows(pa.table({"text": ["a"] * 5000, "image": [None] * 4999 + [BASE64]}))
    lengths = []

    def read(names):
        for batch in rows.read(names):
            if "image" in names:
                lengths.append(len(batch))
            yield batch

    watched = dataclasses.replace(rows, read=read)
    columns = resolve_columns(watched, [Task(prompt="{text}")], {}, None)
    assert unused_media(watched, columns) == {"image": "image"}
    assert sum(lengths) == 2 * 256


@pytest.mark.parametrize("name", ["run", "plan"])
def test_the_summary_says_what_each_column_was_taken_for(command, jobs, tmp_path, name):
    (tmp_path / "a.csv").write_text(f"image,question\n{BASE64},Why?\n")
    settings = jobs.settings(input=tmp_path / "a.csv")
    (tmp_path / "job.yaml").write_text(json.dumps(settings, default=str))
    code, printed = command(name, tmp_path / "job.yaml")
    assert code == 0
    assert "\nColumns: image as image, question as text\n" in printed


def test_a_large_column_of_bytes_is_looked_at_once_for_each_version_of_its_file(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(modality_memo, "LARGE_BYTES", 100)
    file = tmp_path / "rows.parquet"
    job = Job(input=str(file), model="none", prompt="{x}")
    for modality, start in {"image": b"\x89PNG\r\n\x1a\n", "audio": b"fLaC"}.items():
        pq.write_table(pa.table({"x": [start + bytes([n] * 50) for n in range(20)]}), file)
        assert open_input(job, None)[1].kinds == {"x": modality}
        with monkeypatch.context() as patch:
            patch.setattr(RowFile, "read", None)
            assert open_input(job, None)[1].kinds == {"x": modality}
