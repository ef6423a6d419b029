import csv
import datetime
import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types.chat import ChatCompletion

import mmbatch
from mmbatch.jobs.export import ordered
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.answer_table import AnsweredRows
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.output.parts import Footer, answer_table, write_part
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.spec.each import Excerpt
from mmbatch.pipeline.request import Answer, packed_details
from tests.support.jobs import read_output

FIXTURES = Path(__file__).parents[2] / "fixtures"
FAILED = Answer.failed("decode", "it is damaged")


def said(text, **details):
    return Answer(text, "stop", 7, 2, details=packed_details(**details))


@pytest.fixture
def output(tmp_path):
    """Writes an output whose rows are scattered over parts.

    A row is its kept cells with `answer`, and with `each` also `index` and `excerpt`.
    """

    def write(rows, excerpts=None, parts=3, **task):
        columns = RowColumns(excerpts)
        footer = Footer({}, "", True, (AnswerColumns(**task),), rows=columns)
        own = ("answer", "index", "excerpt")
        kept = pa.Table.from_pylist(
            [{k: v for k, v in row.items() if k not in own} for row in rows]
        )
        keys = [columns.key_of(*row.get("index", [number])) for number, row in enumerate(rows)]
        homes = random.Random(0).choices(range(parts), k=len(rows))
        with closing(open_output(tmp_path / "out")) as folder:
            for home in set(homes):
                chosen = [number for number in range(len(rows)) if homes[number] == home]
                answered = AnsweredRows(
                    1,
                    [keys[number] for number in chosen],
                    [bytes(32)] * len(chosen),
                    [rows[number]["answer"] for number in chosen],
                    [rows[number].get("excerpt") for number in chosen],
                )
                table = answer_table(answered, footer.tasks, columns)
                some = kept.take(chosen) if kept.column_names else kept
                folder.add_part(lambda file, t=table, k=some: write_part(file, t, k, footer))
        return tmp_path / "out"

    return write


def files_in(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_rows_come_in_order_and_few_at_a_time(output, monkeypatch):
    monkeypatch.setattr(ordered, "BATCH_BYTES", 2000)
    rows = [
        {"index": divmod(number, 7), "excerpt": Excerpt(1), "answer": said(f"{number:090}")}
        for number in range(3000)
    ]
    folder = output(rows, "pages", parts=9)
    assert list(map(int, mmbatch.read(folder)["response"].to_pylist())) == list(range(3000))
    with closing(ordered.OrderedRows(folder)) as reader:
        assert max(map(len, reader.tables())) < 600


def test_tables_hold_every_row_and_count_the_failed(output, command, tmp_path):
    day = datetime.date(2026, 1, 2)
    cells = {"day": day, "raw": b"\xff", "score": float("nan"), "tags": ["a\u2028b"]}
    folder = output([cells | {"answer": one} for one in (said("a"), FAILED, said("c"))])
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        code, printed = command("export", folder, "--to", tmp_path / "to" / name)
        assert code == 0 and "3 in all; 1 failed" in printed
    assert pq.read_table(tmp_path / "to/a.parquet")["response"].to_pylist() == ["a", None, "c"]
    lines = list(map(json.loads, (tmp_path / "to/a.jsonl").read_text().splitlines()))
    assert [line["error"] for line in lines] == [None, "decode: it is damaged", None]
    assert [lines[0][name] for name in cells] == ["2026-01-02", "/w==", None, ["a\u2028b"]]
    with open(tmp_path / "to/a.csv", newline="") as file:
        assert [row["response"] for row in csv.DictReader(file)] == ["a", "", "c"]


def test_no_csv_cell_is_a_formula(output, command, tmp_path):
    formulas = ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t=1", " =1", "\r\n=1", "\uff1d1"]
    plain = ["-5", "a=b", 'say "x";=1', "two\nlines"]
    folder = output([{"=name": -1, "answer": said(text)} for text in formulas + plain])
    command("export", folder, "--to", tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["response"] for row in rows] == [f"'{text}" for text in formulas] + plain
    assert rows[0]["'=name"] == "-1"


def test_the_openai_format(output, command, tmp_path):
    answers = {
        "x": said("Hi"),
        "y": FAILED,
        "z": said("no no")._replace(finish_reason="repetition"),
    }
    folder = output([{"custom_id": name, "answer": one} for name, one in answers.items()])
    command("export", folder, "--to", tmp_path / "a.jsonl", "--format", "openai")
    first, second, third = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    body = ChatCompletion.model_validate(first["response"]["body"])
    assert (first["custom_id"], first["error"], first["response"]["status_code"]) == (
        "x",
        None,
        200,
    )
    assert (body.choices[0].message.content, body.usage.total_tokens) == ("Hi", 9)
    assert (second["custom_id"], second["response"]) == ("y", None)
    assert second["error"]["message"] == "decode: it is damaged"
    assert (
        ChatCompletion.model_validate(third["response"]["body"]).choices[0].finish_reason
        == "length"
    )


def test_no_name_leads_outside_the_folder_and_none_is_shared(output, command, tmp_path):
    target = tmp_path / "deep" / "to"
    target.mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (target / "link").symlink_to(tmp_path / "elsewhere")
    names = {
        "cats/v1.2.jpg": "cats/v1.2.txt",
        "../../up.jpg": "up.txt",
        "..\\..\\win.jpg": "win.txt",
        f"{tmp_path}/abs.jpg": f"{str(tmp_path)[1:]}/abs.txt",
        "https://me:secret@host/%2e%2e/x%20y.jpg?token=1": "x y.txt",
        "a.jpg": "a.jpg.txt",
        "a.png": "a.png.txt",
        "twice.jpg": "twice.row-7.txt",
        "./twice.jpg": "twice.row-8.txt",
    }
    rows = [{"path": name, "answer": said(name)} for name in [*names, "link/b.jpg", None, ".."]]
    rows[-2]["answer"] = said("")
    folder = output([*rows, {"path": "failed.jpg", "answer": FAILED}])
    code, printed = command("export", folder, "--to", target, "--format", "sidecars")
    assert files_in(tmp_path / "deep") == {f"to/{file}": name for name, file in names.items()}
    assert not files_in(tmp_path / "elsewhere")
    assert code == 3 and "9 written" in printed and "3 could not be" in printed
    assert "leads outside the folder" in printed and "4 files would have shared a name" in printed
    assert "; 1 failed" in printed
    assert "The run has failed rows" in printed


@pytest.mark.parametrize(("to", "form"), [("b.txt", "csv"), (".", "sidecars")])
def test_nothing_is_replaced_without_overwrite(output, command, tmp_path, to, form):
    folder = output([{"path": f"{name}.jpg", "answer": said(name)} for name in "ab"])
    target = tmp_path / "to"
    target.mkdir()
    (tmp_path / "mine").write_text("mine")
    (target / "b.txt").symlink_to(tmp_path / "mine")
    arguments = ["export", folder, "--to", target / to, "--format", form]
    code, printed = command(*arguments)
    assert code == 2 and "--overwrite" in printed and files_in(target) == {"b.txt": "mine"}
    assert command(*arguments, "--overwrite")[0] == 0
    assert files_in(target)["b.txt"] != "mine" == (tmp_path / "mine").read_text()


def test_text_joins_pages_and_marks_the_missing(output, command, tmp_path):
    pages = [said("one"), FAILED, said("three")]
    rows = [
        {"path": "x/a.pdf", "index": (0, number), "excerpt": Excerpt(number + 1), "answer": one}
        for number, one in enumerate(pages)
    ]
    rows.append({"path": "b.pdf", "index": (1, 0), "excerpt": Excerpt(), "answer": FAILED})
    folder = output(rows, "pages")
    _, printed = command("export", folder, "--to", tmp_path / "text", "--format", "text")
    text = "one\n\n[page 2 is missing: decode: it is damaged]\n\nthree"
    assert files_in(tmp_path / "text") == {"x/a.txt": text} and "2 failed" in printed
    command("export", folder, "--to", tmp_path / "each", "--format", "sidecars")
    assert files_in(tmp_path / "each") == {"x/a.0001.txt": "one", "x/a.0003.txt": "three"}


def test_doctags_become_text_and_stay_in_a_sidecar(output, command, tmp_path):
    page = (
        "<doctag><section_header_level_1><loc_1><loc_20>Prices</section_header_level_1>\n"
        "<text><loc_3>Use <b> here.</text>\n<unordered_list><list_item><loc_4>a</list_item>\n"
        "<list_item>b</list_item>\n</unordered_list>\n"
        "<otsl><loc_5><ched>x<ched>y<nl><fcel>1<ecel><nl></otsl>\n</doctag>"
    )
    folder = output([{"path": "a.pdf", "answer": said(page)}])
    for form in ("text", "sidecars"):
        command("export", folder, "--to", tmp_path / "to" / form, "--format", form)
    assert files_in(tmp_path / "to") == {
        "text/a.txt": "Prices\n\nUse <b> here.\n\n- a\n- b\n\n| x | y |\n| 1 |  |",
        "sidecars/a.txt": page,
    }


def test_subtitles_from_segments(output, command, tmp_path):
    segments = [
        {"start": 0.5, "end": 59.9996, "text": "A <b> & c"},
        {"start": 3661.25, "end": 3662.0, "text": "one\n\n1 --> 2"},
    ]
    answers = {"a.mp3": said("x", segments=segments), "quiet.wav": said("", segments=[])}
    folder = output(
        [{"path": name, "answer": one} for name, one in answers.items()], timestamps=True
    )
    for form in ("srt", "vtt"):
        command("export", folder, "--to", tmp_path / "to", "--format", form)
    assert files_in(tmp_path / "to") == {
        "a.srt": "1\n00:00:00,500 --> 00:01:00,000\nA <b> & c\n\n"
        "2\n01:01:01,250 --> 01:01:02,000\none\n1 \u2192 2\n\n",
        "a.vtt": "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\nA &lt;b&gt; &amp; c\n\n"
        "01:01:01.250 --> 01:01:02.000\none\n1 --&gt; 2\n\n",
        "quiet.srt": "",
        "quiet.vtt": "WEBVTT\n\n",
    }


def test_subtitles_from_stretches(output, command, tmp_path):
    rows = [
        {"path": "a.mp4", "index": (0, 0), "excerpt": Excerpt(None, 1, 2), "answer": said("A cat.")}
    ]
    command("export", output(rows, "stretches"), "--to", tmp_path / "to", "--format", "srt")
    assert files_in(tmp_path / "to") == {"a.srt": "1\n00:00:01,000 --> 00:00:02,000\nA cat.\n\n"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--to", "x"], "Pass --format"),
        (["--to", "x", "--format", "sidecar"], "Did you mean 'sidecars'"),
        (["--to", "x", "--format", "srt", "--name-column", "row_index"], "audio.timestamps"),
        (["--to", "x", "--format", "text"], "--name-column"),
        (["--to", "x.csv", "--column", "respons"], "Did you mean 'response'"),
        (["--to", "out/x.csv"], "lies in the output"),
        (["--to", "s3://bucket/x.csv"], "a path on this machine"),
    ],
)
def test_an_export_that_cannot_work_is_refused(
    output, command, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    code, printed = command("export", output([{"answer": said("a")}]), *arguments)
    assert code == 2 and cause in printed
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "old", sorted(FIXTURES.glob("*/output")), ids=lambda path: path.parent.name
)
def test_outputs_of_earlier_formats_are_read_and_exported(old, command, tmp_path):
    folder = shutil.copytree(old, tmp_path / "old")
    rows = read_output(folder)
    assert mmbatch.read(folder).to_pylist() == rows
    column = "response" if "response" in rows[0] else "typed"
    for form in ("jsonl", "openai", "csv", "parquet", "text"):
        flags = ["--format", form, "--column", column, "--name-column", "row_index"]
        code, printed = command("export", folder, "--to", tmp_path / form, *flags)
        assert code == 0 and f"{len(rows)} in all" in printed
    lines = list(map(json.loads, (tmp_path / "jsonl").read_text().splitlines()))
    assert [line[column] for line in lines] == [row[column] for row in rows]
