"""Finds what a media cell's text points at: a file, a URL, or the bytes of a `data:` URL."""

import base64
import binascii
import os
import re
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from mmbatch.jobs.spec.locations import LONGEST_PATH, Location
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content

_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_PARENT_OR_CHAIN = re.compile(r"\.\.(/|\\|$)|::")


class Locator:
    def __init__(self, root: Location, confined: bool = False, or_here: bool = False) -> None:
        """With `or_here`, a file in the working directory beats one under a remote `root`."""
        self._root = root
        self._confined = confined
        self._tries_working_directory = or_here and not confined
        self._real_root: Path | None = None
        if isinstance(root, Path):
            self._real_root = Path(os.path.realpath(root))

    def __call__(self, value: object) -> Content | str:
        """Text is a URL that is still to be fetched."""
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str):
            raise RowError(f"a media cell holds bytes, a path or a URL, not {type(value).__name__}")
        text = value.strip()
        if text[:5].lower() == "data:" and "," in text:
            return _data_of(text)
        if not text or "\0" in text or not _is_valid_unicode(text):
            raise RowError("the cell holds no usable path")
        if text[:5].lower() == "file:":
            return self._file(_path_of(text))
        if is_address(text):
            return self._url(text)
        if len(text) > LONGEST_PATH or "\n" in text:
            # Media in a format that can't be told by its first bytes.
            if re.match(r"[\w+/-]{60}", text, re.ASCII) and "." not in text:
                return decode_base64(text)
            raise RowError("the cell holds no usable path, and no base64")
        if isinstance(self._root, Path) or os.path.isabs(text):
            return self._file(value)
        if self._tries_working_directory and os.path.isfile(value):
            return Path(value).absolute()
        return self._url(f"{self._root}/{text.removeprefix('./')}")

    @property
    def follows_links(self) -> bool:
        return self._confined

    def describe(self) -> list[object]:
        """All that shapes what a cell points at."""
        here = os.getcwd() if self._tries_working_directory and not self._real_root else None
        return [self._root, self._real_root, self._confined, here, os.path.expanduser("~")]

    def from_root(self, file: Path) -> Path:
        """Its path from the root, if it lies under it."""
        for root in (self._root, self._real_root):
            if isinstance(root, Path) and file.is_relative_to(root):
                return file.relative_to(root)
        return file

    def _file(self, text: str) -> Path:
        root = self._root if isinstance(self._root, Path) else Path("/")
        path = root / text
        # As typed into a spreadsheet, perhaps on Windows.
        tidied = os.path.expanduser(text.strip().replace("\\", "/"))
        if tidied != text and not os.path.lexists(path):
            path = root / tidied
        if not self._confined:
            return path
        real = Path(os.path.realpath(path))
        if not (self._real_root and real.is_relative_to(self._real_root)):
            raise RowError("the path leads outside media_root, which confine_media forbids")
        return real

    def _url(self, url: str) -> str:
        if not self._confined:
            return url
        starts_at_root = isinstance(self._root, str) and url.startswith(f"{self._root}/")
        if not starts_at_root or _PARENT_OR_CHAIN.search(unquote(url)):
            raise RowError("the URL leads outside media_root, which confine_media forbids")
        return url


def is_address(text: str) -> bool:
    return bool(_URL.match(text))


def decode_base64(text: str | bytes) -> bytes:
    """Also in its URL-safe form, wrapped into lines, or without padding."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise RowError("the cell's base64 is not valid") from None


def _data_of(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    if header.lower().endswith(";base64"):
        return decode_base64(data)
    return data


def _path_of(url: str) -> str:
    path = re.sub(r"^file:(//(localhost(?=/))?)?", "", url, flags=re.IGNORECASE)
    unquoted = os.fsdecode(unquote_to_bytes(path))
    if "\0" in unquoted:
        raise RowError("the cell holds no usable path")
    # Many write "file://" + path, and escape nothing.
    if os.path.lexists(path) and not os.path.lexists(unquoted):
        return path
    return unquoted


def _is_valid_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text
