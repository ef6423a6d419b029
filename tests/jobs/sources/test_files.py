import base64
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.sources.rows import PROBLEM
from mmbatch.jobs.spec.input_settings import CsvSettings
from tests.support.media import melody, movie, photo, wav

IDS = ["007", "010", "1e3"]
PROMPT = "{image}Why?"


def read(file, content, wanted=(), **options):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = open_rows(str(file), wanted=wanted, **options)
    table = pa.Table.from_batches(rows.batches(rows.schema.names))
    return table.select(rows.schema.names).to_pylist(), table[PROBLEM].to_pylist()


def batch_line(name, content, **body):
    body = {"model": "any", "messages": [{"role": "user", "content": content}], **body}
    return json.dumps({"custom_id": name, "url": "/v1/chat/completions", "body": body}) + "\n"


def test_one_dataset_in_every_form(jobs, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    rows, lines = [{"id": name, "image": f"photos/{name}.png"} for name in IDS], []
    for seed, row in enumerate(rows):
        (tmp_path / row["image"]).write_bytes(photo(seed))
        url = "data:image/png;base64," + base64.b64encode(photo(seed)).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Why?"}]
        lines.append(batch_line(row["id"], parts))
    (tmp_path / "batch.jsonl").write_text("".join(lines))
    as_lines = "".join(json.dumps(row) + "\n" for row in rows)
    files = {
        "a.jsonl": as_lines.encode(),
        "a.jsonl.gz": gzip.compress(as_lines.encode()),
        "a.json": json.dumps(rows, indent=1).encode(),
        "a.csv": "".join(f"{a},{b}\n" for a, b in [rows[0], *(r.values() for r in rows)]).encode(),
    }
    files["a.tsv"] = files["a.csv"].decode().replace(",", "\t").encode("utf-16")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    dataset = datasets.Dataset.from_dict({"id": IDS, "image": [photo(n) for n in range(3)]})
    dataset = dataset.cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(a=dataset.select([0]), b=dataset).save_to_disk(tmp_path / "splits")
    # A hub repository's layout, in a folder that stands in for the hub.
    dataset.to_parquet(tmp_path / "repository" / "small" / "test.parquet")
    dataset.select([0]).to_parquet(tmp_path / "repository" / "other.parquet")
    (tmp_path / "repository" / "README.md").write_text(
        "---\nconfigs:\n- {config_name: other, data_files: other.parquet}\n"
        "- {config_name: small, data_files: [{split: test, path: small/test.parquet}]}\n---\n"
    )
    load, hub = datasets.load_dataset, {"org/name": str(tmp_path / "repository")}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *a, **k: load(hub[name], *a, **k, cache_dir=tmp_path)
    )
    forms = [(tmp_path / name, {}) for name in [*files, "saved"]]
    forms += [(tmp_path / "splits", {"split": "b"}), ("org/name", {"config": "small"})]
    expected = jobs.run(dataset, prompt=PROMPT).column("response")
    assert len(set(expected)) == 3
    for source, part in forms:
        result = jobs.run(source, prompt=PROMPT, dataset=part)
        assert (result.column("response"), result.column("id")) == (expected, IDS), source
    folder = jobs.run(tmp_path / "photos", prompt=PROMPT)
    assert folder.column("response") == expected
    assert folder.column("path") == [f"{name}.png" for name in IDS]
    batch = jobs.run(tmp_path / "batch.jsonl", prompt=None)
    assert (batch.column("response"), batch.column("custom_id")) == (expected, IDS)
    assert "messages" not in batch.rows[0]
    with pytest.raises(JobError, match=r"splits a, b.*dataset\.split"):
        jobs.run(tmp_path / "splits", prompt=PROMPT)


TIDY = [{"id": "007", "text": 'Où, "là"?'}, {"id": "010", "text": None}]


@pytest.mark.parametrize("wanted", [(), ("text",)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        'id,text\n007,"Où, ""là""?"\n010,',
        'id;text\r\n007;"Où, ""là""?"\r\n010;\r\n',
        'id\ttext\r007\tOù, "là"?\r010\r',
        'sep=|\nid|text\n007|Où, "là"?\n010|\n',
        'Export of May,,\n,,\nid , text,\n\n007,"Où, ""là""?",\n,,\n010,,\n,,\n',
        'id, text\n007, "Où, ""là""?"\n010, \n',
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, text, encoding, wanted):
    assert read(tmp_path / "a.csv", text.encode(encoding), wanted) == (TIDY, [None, None])


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("Export of May\n\nid;text\n1;a, b\n", [{"id": "1", "text": "a, b"}]),
        (
            "text\nWhat, then?\nA cat, or not?\n",
            [{"text": "What, then?"}, {"text": "A cat, or not?"}],
        ),
        ("id,text\n1,a; 'b'; c\n", [{"id": "1", "text": "a; 'b'; c"}]),
    ],
)
def test_separators_that_are_hard_to_find(tmp_path, text, rows):
    assert read(tmp_path / "a.csv", text, ["text"])[0] == rows


def test_a_broken_csv_row_fails_alone(tmp_path):
    text = b'a,b\n1,"open\n2,"two\nlines"\n3,x,y\n4,' + b"\xff\n" + "5,é è\n".encode()
    rows, problems = read(tmp_path / "a.csv", text, csv=CsvSettings(encoding="utf-8"))
    assert [row for row, problem in zip(rows, problems, strict=True) if not problem] == [
        {"a": "2", "b": "two\nlines"},
        {"a": "5", "b": "é è"},
    ]
    assert [problem and problem[:6] for problem in problems] == [
        *("line 2", None, "line 5", "line 6", None)
    ]


def test_json_types_and_broken_lines(tmp_path):
    lines = [
        '\ufeff{"a": 1, "b": 1, "c": [1], "d": {"x": 1}, "e": 9007199254740993}',
        "",
        '{"a": 2.5, "b": "x", "c": [], "d": {"y": "z"}, "e": 0.5, "f": {}}',
        *('{"a": ', "[1]", r'{"b": "\ud83d"}'),
    ]
    rows, problems = read(tmp_path / "a.jsonl", "\r\n".join(lines))
    assert rows[:2] == [
        {"a": 1, "b": "1", "c": [1], "d": {"x": 1, "y": None}, "e": "9007199254740993", "f": None},
        {"a": 2.5, "b": "x", "c": [], "d": {"x": None, "y": "z"}, "e": "0.5", "f": "{}"},
    ]
    assert [one and one[:6] for one in problems] == [None, None, "line 4", "line 5", "line 6"]


def test_a_boolean_among_numbers_stays_a_boolean(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"a": [1.5, true]}')[0] == [{"a": "[1.5, true]"}]


def test_batch_lines_keep_their_own_settings(jobs, tmp_path):
    bodies = [{}, {"max_tokens": 2}, {"max_completion_tokens": 99}, {"temperature": 2.0}]
    bodies += [{"n": 2}, {"top_p": 7}]
    lines = [batch_line(str(n), "Why?", **body) for n, body in enumerate(bodies)]
    (tmp_path / "a.jsonl").write_text("".join(lines) + "{broken\n")
    result = jobs.run(tmp_path / "a.jsonl", prompt=None)
    assert result.column("output_tokens")[:3] == [5, 2, 5]
    assert result.rows[3]["response"] != result.rows[0]["response"]
    for error, cause in zip(result.column("error")[4:], ["`n`", "`top_p`", "line 7"], strict=True):
        assert cause in error


def test_a_folder_gives_the_files_that_the_job_can_use(jobs, tmp_path, checkpoint):
    files = {
        "_DSC1.JPG": photo(0),
        "sub/no-extension": photo(1),
        "sub/\udce9.png": photo(2),
        "sub/broken.png": b"nothing",
        "._DSC1.JPG": b"resource fork",
        "notes.csv": b"a,b\n",
        "clip.mov": movie(0),
        "word.wav": wav(melody(0)),
    }
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    result = jobs.run(tmp_path / "in", prompt=PROMPT, output=tmp_path / "in" / "answers")
    assert [(row["path"], row["error"] is None) for row in result.rows] == [
        ("_DSC1.JPG", True),
        ("sub/broken.png", False),
        ("sub/no-extension", True),
        ("sub/\ufffd.png", True),
    ]
    assert jobs.run(tmp_path / "in", prompt="{video}Why?").column("path") == ["clip.mov"]
    heard = jobs.run(tmp_path / "in" / "*.wav", prompt="{audio}", model=checkpoint("whisper"))
    assert heard.column("error") == [None]
    with pytest.raises(JobError, match="Did you mean 'image'"):
        jobs.run(tmp_path / "in" / "sub", prompt="{imgae}")


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", ""), ("a.csv", "image\n"), ("a.jsonl", "\n"), ("", None)]
)
def test_empty_inputs(jobs, tmp_path, name, content):
    (tmp_path / "in").mkdir()
    if name:
        (tmp_path / "in" / name).write_text(content)
    jobs.run(tmp_path / "in" / name, prompt=PROMPT, output=tmp_path / "out")
    table = pq.read_table(tmp_path / "out")
    assert (len(table), table.schema.field("response").type) == (0, pa.string())


def test_datasets_loads_kept_media_as_media(jobs, tmp_path):
    features = datasets.Features(
        image=datasets.Image(),
        response=datasets.Audio(),
        clips=datasets.List(datasets.Video()),
        kind=datasets.ClassLabel(names=["a", "b"]),
    )
    cell = {"bytes": photo(0), "path": None}
    row = {"image": cell, "response": cell, "clips": [cell], "kind": 1}
    pq.write_table(pa.Table.from_pylist([row], features.arrow_schema), tmp_path / "a.parquet")
    for reused in (0, 1):
        settings = {"prompt": PROMPT, "keep": list(row), "output": tmp_path / "out"}
        assert jobs.run(tmp_path / "a.parquet", **settings).report["rows_reused"] == reused
    loaded = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "c")
    names = ["image", "input_response", "clips", "kind"]
    assert [loaded.features[name] for name in names] == list(features.values())
    assert loaded.select_columns("image")[0]["image"].size == (64, 48)
