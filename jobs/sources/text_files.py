"""Opens an input file as text, whatever its compression and encoding."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.models.errors import JobError, cause_of

SAMPLE_BYTES = 1 << 20
NOT_TEXT = re.compile("[\ud800-\udfff]")
"""Finds the bytes that a file's encoding could not read."""
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED = {rb"([^\0]\0){2}": "utf-16-le", rb"(\0[^\0]){2}": "utf-16-be"}
_SPREADSHEETS = (
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5", "mac_roman"),
)
logger = logging.getLogger("mmbatch")


@contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[TextIO]:
    """Line ends are left as they are."""
    with _failing_clearly(file), file.open_plain() as stream:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")


def marked_encoding(file: InputFile) -> str | None:
    with _failing_clearly(file), file.open_plain() as stream:
        start = stream.read(4)
    marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
    unmarked = (name for zeros, name in _UNMARKED.items() if re.match(zeros, start))
    return next(marked, None) or next(unmarked, None)


def guessed_encoding(file: InputFile) -> str:
    """Only lines beyond ASCII can tell, and they may come late in the file."""
    telling = bytearray()
    with _failing_clearly(file), file.open_plain() as stream:
        while len(telling) < SAMPLE_BYTES and (lines := stream.readlines(SAMPLE_BYTES)):
            telling += b"".join(line for line in lines if not line.isascii())
    as_utf8 = telling.decode(errors="surrogateescape")
    unread = len(NOT_TEXT.findall(as_utf8))
    # A few damaged bytes fail their own rows, and don't make the file another encoding.
    if sum(not one.isascii() for one in as_utf8) >= 2 * unread:
        return "utf-8"
    encoding = _likeliest(bytes(telling))
    logger.warning(
        "%s is not UTF-8, and is read as %s. If that is wrong, set csv.encoding.",
        file.name,
        encoding,
    )
    return encoding


def _likeliest(sample: bytes) -> str:
    """A few accents fit many code pages, so another must beat the commonest one clearly."""
    import chardet

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_SPREADSHEETS)
    weighted = {
        name: guess["confidence"] * (2 if "1252" in name else 1)
        for guess in guesses
        if (name := guess["encoding"])
    }
    return max(weighted, key=weighted.__getitem__, default="utf-8")


@contextmanager
def _failing_clearly(file: InputFile) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:  # each filesystem and each compression has errors of its own
        raise JobError(f"The input {file.path} can't be read. {cause_of(error)}") from error
