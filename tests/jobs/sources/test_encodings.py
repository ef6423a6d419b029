# ruff: noqa: RUF001
import gzip

import pytest

from mmbatch import JobError
from mmbatch.jobs.spec.input_settings import CsvSettings
from tests.jobs.sources.test_files import read

LEGACY = [
    ("cp1252", "café"),
    ("cp1252", "Price 5 €"),
    ("cp1252", "it’s"),
    ("cp1252", "¿Hay un niño?"),
    ("cp1252", "Größe der Tür"),
    ("cp1252", "São Paulo"),
    ("cp1252", "Che cosa c’è nella foto? Una città che non è molto grande."),
    ("cp1252", "Il gatto è sul tavolo e non può scendere"),
    ("cp1250", "Příliš žluťoučký kůň"),
    ("cp1250", "Łódź"),
    ("cp1251", "Что на фото?"),
    ("cp1253", "Τι δείχνει η φωτογραφία;"),
    ("cp1254", "Fotoğrafta ne görüyorsunuz? Işık çok güzel."),
    ("cp1255", "מה רואים בתמונה הזאת?"),
    ("cp1256", "ماذا يوجد في هذه الصورة؟"),
    ("cp1257", "Kas pavaizduota šioje nuotraukoje? Žąsų būrys ežere."),
    ("cp874", "ในภาพนี้มีอะไรบ้าง"),
    ("cp932", "これは何ですか"),
    ("cp932", "これはポストですか"),  # the second byte of ポ is `|`
    ("gb18030", "这张照片里有什么"),
    ("big5", "這張照片裡有什麼"),
    ("cp949", "이 사진에 무엇이 있습니까?"),
    ("mac_roman", "Un élève à la fenêtre"),
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def as_csv(texts, line_end="\r\n"):
    lines = ["id,text", *(f"{number},{text}" for number, text in enumerate(texts))]
    return line_end.join(lines) + line_end


def read_texts(file, content, **options):
    rows, _ = read(file, content, ["text"], **options)
    return [row["text"] for row in rows]


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(("encoding", "text"), LEGACY)
def test_a_code_page_is_read_with_a_warning(tmp_path, caplog, encoding, text, repeats):
    texts = [text, "What is it?"] * repeats
    assert read_texts(tmp_path / "a.csv", as_csv(texts).encode(encoding)) == texts
    assert "csv.encoding" in caplog.text
    assert text.rstrip(";") in caplog.text


@pytest.mark.parametrize("text", ["plain", "é", "Что на фото?", "上の写真 😀", "ગુજરાતી"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_without_a_warning(tmp_path, caplog, encoding, text):
    assert read_texts(tmp_path / "a.csv", as_csv([text]).encode(encoding)) == [text]
    assert read_texts(tmp_path / "a.jsonl", f'{{"text": "{text}"}}\n'.encode(encoding)) == [text]
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        *("<meta charset=koi8-r> é", "<meta charset=windows-1252> é", "# coding: cp1251 é"),
        *("OTTOMÜLLER", "ID3é", "BMé", "MZé", "%PDF-é", "a\0b", "x" * 5000 + "é"),
    ],
)
def test_a_cell_that_looks_like_another_format_is_text(tmp_path, text):
    assert read_texts(tmp_path / "a.csv", f"text\n{text}\né\n") == [text, "é"]
    assert read_texts(tmp_path / "a.csv", as_csv([text, "é"])) == [text, "é"]


@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_text_beyond_ascii_may_come_late(tmp_path, encoding, line_end):
    texts = ["x" * 10_000] * 300 + ["Что на фото?"]
    content = gzip.compress(as_csv(texts, line_end).encode(encoding), 1)
    assert read_texts(tmp_path / "a.csv.gz", content) == texts


def test_a_late_damaged_byte_fails_only_its_row(tmp_path):
    texts = ["Où est le café?"] * 300
    content = as_csv(texts).encode() + b"300,\xff\r\n"
    rows, problems = read(tmp_path / "a.csv", content)
    assert [row["text"] for row in rows] == [*texts, None]
    assert "csv.encoding" in problems[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_early_damaged_byte_asks_for_the_setting(tmp_path, caplog, encoding):
    content = "text\ncafé\n".encode(encoding) + b"\xff\n"
    read(tmp_path / "a.csv", content)
    assert "csv.encoding" in caplog.text
    stated = CsvSettings(encoding="utf-8")
    assert read_texts(tmp_path / "a.csv", content, csv=stated) == ["café", None]


@pytest.mark.parametrize("encoding", ["cp850", "utf-8-sig", "utf-16"])
def test_the_setting_holds_unless_the_file_is_marked(tmp_path, caplog, encoding):
    content = as_csv(["£5"]).encode(encoding)
    assert read_texts(tmp_path / "a.csv", content, csv=CsvSettings(encoding="cp850")) == ["£5"]
    assert not caplog.text


def test_what_is_no_text_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"csv\.encoding"):
        read(tmp_path / "a.csv", bytes(range(256)))
