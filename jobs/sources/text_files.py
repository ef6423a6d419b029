"""Opens an input file as text, whatever its compression and encoding."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import BinaryIO, TextIO

import chardet

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.models.errors import JobError, cause_of

NOT_TEXT = re.compile("[\ud800-\udfff]")
"""Finds the bytes that a file's encoding could not read."""

SAMPLE_BYTES = 4096
SAMPLE_CELLS = 100
MARKED = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
"""The encodings that a file's first bytes give away."""
CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258"),
    *("cp874", "cp932", "cp949", "gb18030", "big5", "mac_roman"),
)
"""Those that spreadsheets write. Among all that chardet knows, short files go to rare ones."""
# After a byte beyond ASCII, `|` may be the second half of a character.
_CELL_END = re.compile(r'[\t\r\n,;"]|(?<![\x80-\xff])\|')

logger = logging.getLogger("mmbatch")


@contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[TextIO]:
    """Line ends are left as they are."""
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # the same, but it drops a byte order mark
    with _open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")


def find_encoding(file: InputFile, stated: str | None) -> str:
    """`stated` comes from the job or the format. Only a file that is marked otherwise beats it."""
    if stated:
        return marked_encoding(_first_bytes(file)) or stated
    sample = _sample(file)
    encoding = _detect(sample, ("ascii", "utf-8", *MARKED, *CODE_PAGES))
    if encoding is None:
        raise JobError(
            f"The input {file.path} is not text in an encoding that can be told. "
            "If it is a CSV, set csv.encoding."
        )
    if encoding == "ascii":  # as far as the sample goes
        return "utf-8"
    if not encoding.lower().startswith("utf"):
        logger.warning(
            "%s is not UTF-8, and is read as %s: %r. If that is wrong, set csv.encoding.",
            file.name,
            encoding,
            sample.decode(encoding, "replace").strip()[:60],
        )
    return encoding


def marked_encoding(content: bytes) -> str | None:
    return _detect(content[:SAMPLE_BYTES], MARKED)


def _detect(sample: bytes, candidates: tuple[str, ...]) -> str | None:
    result = chardet.detect(
        sample,
        include_encodings=candidates,
        no_match_encoding=None,
        empty_input_encoding="utf-8-sig",
    )
    return result["encoding"]


def _sample(file: InputFile) -> bytes:
    """The first cells beyond ASCII. No others tell encodings apart, and these may come late."""
    start = _first_bytes(file)
    if b"\0" in start:  # characters of several bytes each would be cut in two below
        return start
    cells: list[str] = []
    with open_text(file, "latin-1") as text:  # a character for each byte
        for line in filterfalse(str.isascii, text):
            cells += filterfalse(str.isascii, _CELL_END.split(line))
            if len(cells) >= SAMPLE_CELLS:
                break
    return " ".join(["", *dict.fromkeys(cells), ""]).encode("latin-1")


def _first_bytes(file: InputFile) -> bytes:
    with _open_bytes(file) as stream:
        return stream.read(SAMPLE_BYTES)


@contextmanager
def _open_bytes(file: InputFile) -> Iterator[BinaryIO]:
    try:
        with file.open_decompressed() as stream:
            yield stream
    except JobError:
        raise
    except Exception as error:  # each filesystem and each compression has errors of its own
        raise JobError(f"The input {file.path} can't be read. {cause_of(error)}") from error
