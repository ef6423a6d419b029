import csv
import io
import random
import tracemalloc

import pyarrow as pa
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.csv import split
from mmbatch.jobs.sources.csv.split import STRAY_QUOTE, TOO_LONG, split_rows
from mmbatch.jobs.sources.open import open_rows
from mmbatch.jobs.spec.input_settings import CsvSettings


def read(folder, text, wanted=("text",), **settings):
    (folder / "a.csv").write_bytes(text.encode())
    rows = open_rows(str(folder / "a.csv"), wanted=wanted, csv=CsvSettings(**settings))
    table = pa.Table.from_batches(rows.batches(rows.schema.names))
    return table.select(rows.schema.names).to_pydict()


def rows_of(text):
    return list(split_rows(io.StringIO(text, newline=""), ",", spaced=False))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Kind,Note\nphoto,one\ntext,two\nphoto,three\n", "Kind, Note"),
        ("Kind;Note\r\ntext;two\r\nphoto;three\r\n", "Kind, Note"),
        ("Kind,Note\nphoto,one\ntext,two\n", "Kind, Note"),
        ("Kind,Note\nphoto,one\n\ntext,two\nvideo,three\n", "Kind, Note"),
        ("Kind,Note\r\r\ntext,two\r\r\nphoto,3\r\r\n", "Kind, Note"),
        ("Kind,Note\nphoto,\ntext,two\nvideo,three\n", "Kind, Note"),
        ("Kind,Note\nphoto,one\ntext,two,more\n", "Kind, Note"),
        ("Kind,Note,\nphoto,one,\ntext,two,remark\nvideo,three,\n", "Kind, Note, column_3"),
        ("Export of May,\n,\nKind,Note\ntext,two\nphoto,one\n", "Kind, Note"),
        (",Kind\n0,text\n1,photo\n", "column_1, Kind"),
        ("Kind,Note\n1,text,two\n2,photo,one\n", "Kind, Note"),
        ("Kind\nphoto\ntext\nvideo\n", "Kind"),
        ("Kind of file\nphoto\n\ntext\nvideo\n", "Kind of file"),
        ("Kind,2023,2024\n\ntext,1,2\nphoto,3,4\n", "Kind, 2023, 2024"),
    ],
)
def test_a_data_row_never_becomes_the_header(tmp_path, text, columns):
    with pytest.raises(JobError, match=f"'text'.* are: {columns}\\. Line .* taken for data"):
        read(tmp_path, text)


def test_nor_does_a_cell_that_another_separator_splits(tmp_path):
    table = read(tmp_path, "id,tags\n1,photo;text;old\n2,a;b;c\n")
    assert table == {"id": ["1", "2"], "tags": ["photo;text;old", "a;b;c"]}


def test_nor_a_row_below_a_header_with_a_stray_quote(tmp_path):
    with pytest.raises(JobError, match="no header row"):
        read(tmp_path, '"Kind" of,Note\ntext,two\nphoto,one\n')


def test_nor_a_row_that_names_more_columns_than_the_header(tmp_path):
    with pytest.raises(JobError, match=r"names 'text'.* are: image, Kind\."):
        read(tmp_path, "image,Kind\na.jpg,photo\nimage,text\n", ["image", "text"])


@pytest.mark.parametrize("wanted", [["text"], ["id", "text"]])
@pytest.mark.parametrize(
    "title",
    [
        "Export\n",
        "Export of May,,\n,,\n",
        "text,,\n",
        "Export\nSaved:,2024-05-01\nBy:,Kim\n\n",
        "Report,May,\n",
        "Photos of May, by Kim, final\n\n",
        "Export,,2024-05-01\n,,\n",
        "Shop,Berlin,2024\n\n",
        '"May" export\n',
        "# saved by hand\n# on a Monday\n",
    ],
)
def test_titles_are_skipped_and_counted(tmp_path, caplog, title, wanted):
    table = read(tmp_path, f"{title}id,text,note\n1,text,a\n2,b,c\n", wanted)
    assert table == {"id": ["1", "2"], "text": ["text", "b"], "note": ["a", "c"]}
    assert f"Skipped {len(title.splitlines())} line" in caplog.text


@pytest.mark.parametrize(
    "title", ["Export of May\n\n", "Saved:\n\n", "Export, May\n\n", "# By: Kim\n"]
)
def test_a_title_above_one_column(tmp_path, title):
    assert read(tmp_path, f"{title}text\nWhy?\nHow?\n") == {"text": ["Why?", "How?"]}


def test_nothing_is_said_where_no_line_is_skipped(tmp_path, caplog):
    assert read(tmp_path, "sep=;\nid;text\n1;text\n") == {"id": ["1"], "text": ["text"]}
    assert not caplog.text


def reading_on_from_each_line(text):
    """What `split_rows` must give, in quadratic time."""
    lines = io.StringIO(text, newline="").readlines()
    start = 0
    while start < len(lines):
        reader = csv.reader(lines[start:], strict=True)
        try:
            cells, count = next(reader), reader.line_num
        except csv.Error:
            cells, count = STRAY_QUOTE, 1
        if "".join(cells).strip():
            yield start + 1, cells
        start += count


def test_a_stray_quote_costs_only_its_line_wherever_it_is():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(['"', '"', ",", "a", "\n", "\r\n", "\r", '","'], k=20))
        assert rows_of(text) == list(reading_on_from_each_line(text)), text


@pytest.mark.parametrize("line", ['1,x","y\n', '",x,"\n"a",b","\n', '1,"open\n', '1,""x","y\n'])
def test_open_quotes_are_read_a_few_times_at_most(monkeypatch, line):
    lines = io.StringIO(line * 3000).readlines()
    reads = []
    reader = csv.reader

    def counting(source, *args, **options):
        return reader((reads.append(1) or one for one in source), *args, **options)

    monkeypatch.setattr(csv, "reader", counting)
    assert len(list(split_rows(lines, ",", spaced=False))) >= 1500
    assert len(reads) <= 6 * len(lines)


def test_a_quote_that_never_closes_holds_little_memory():
    lines = ('1,"open\n' if number == 0 else f"{number},{'x' * 5000}\n" for number in range(8000))
    tracemalloc.start()
    try:
        good = sum(cells != STRAY_QUOTE for _, cells in split_rows(lines, ",", spaced=False))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert good == 7999
    assert peak < 5 << 20  # of 40 MB


def test_open_quotes_do_not_add_up_to_one_endless_row():
    rows = rows_of('1,x","y\n' * (split.MOST_CELLS + 9) + '2,5"\n3,z\n')
    assert len(rows) > split.MOST_CELLS
    assert rows[-1][1] == ["3", "z"]


def test_a_long_cell_of_many_lines(tmp_path):
    cell = 'a line, with "quotes" and é\r\n\n' * 50_000
    escaped = cell.replace('"', '""')
    assert read(tmp_path, f'id,text\n1,"{escaped}"\n2,b\n')["text"] == [cell, "b"]


def test_a_row_past_the_limit_fails_as_one(monkeypatch):
    monkeypatch.setattr(split, "ROW_CHARACTERS", 10)
    rows = rows_of('1,"a\nb\nc\nd\ne"\n2,long enough\n3,z\n')
    assert rows == [(1, TOO_LONG), (6, TOO_LONG), (7, ["3", "z"])]


def test_the_header_s_line_can_be_stated(tmp_path):
    text = "Questions\ntext\nWhy?\n"
    with pytest.raises(JobError, match=r"csv\.header_line"):
        read(tmp_path, text)
    assert read(tmp_path, text, header_line=2) == {"text": ["Why?"]}
    with pytest.raises(JobError, match="no header row"):
        read(tmp_path, text, header_line=9)
