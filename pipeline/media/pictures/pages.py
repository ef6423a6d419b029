"""Finds the pages of a TIFF from its directories, and decodes nothing."""

import io
import warnings
from typing import BinaryIO

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, open_content

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_FRAMES = 1000
_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _IMAGE_WIDTH = 254, 255, 256
_REDUCED_OR_MASK = 0b101  # bits of NewSubfileType
_REDUCED = 2  # a value of SubfileType


def page_frames(content: Content) -> list[int]:
    """The frames that a viewer shows as pages. Previews and masks are none."""
    try:
        with open_content(content) as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's, about odd tags
            return _page_frames(stream) or [0]
    except OSError:
        return [0]  # the decoder will say what is wrong


def _page_frames(stream: BinaryIO) -> list[int]:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    header = stream.read(16)
    is_canon_raw = header[8:10] == b"CR"  # its other directories are previews and sensor data
    if len(header) < 16 or is_canon_raw:
        return []
    is_big_tiff = b"+" in header[:4]
    directory = ImageFileDirectory_v2(header if is_big_tiff else header[:8])
    visited: list[int] = []
    pages: list[int] = []
    while directory.next and directory.next not in visited:
        frame = len(visited)
        if frame == MOST_FRAMES:
            raise RowError(f"the TIFF has over {MOST_FRAMES} pages")
        if directory.next >= size:
            raise RowError(f"the TIFF is cut short: its page {len(pages) + 1} is missing")
        visited.append(directory.next)
        stream.seek(directory.next)
        directory.load(stream)
        if _IMAGE_WIDTH not in directory:  # a stray link, which viewers pass over
            break
        flags = directory.get(_NEW_SUBFILE_TYPE, 0)
        is_marked = isinstance(flags, int) and flags & _REDUCED_OR_MASK
        if not is_marked and directory.get(_SUBFILE_TYPE) != _REDUCED:
            pages.append(frame)
    return pages
