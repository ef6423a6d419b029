"""Renders a PDF's pages as a viewer shows them: turned, with their annotations and filled forms."""

import atexit
import math
import os
import weakref
from contextlib import closing
from typing import Any

import pypdfium2
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.media.last_file import LastFile
from mmbatch.pipeline.settings import Decoding

POINTS_AN_INCH = 72
MOST_PAGE_PIXELS = 40_000_000  # A0 at 144 dpi, or A4 at 600; every model shrinks it further
LONGEST_SIDE = 30_000
MOST_PARSED_BYTES = 32 << 20
_REFUSALS = {
    pypdfium2.raw.FPDF_ERR_PASSWORD: "the PDF needs a password; save a copy without one",
    pypdfium2.raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that can't be read",
}


class _OpenPdf:
    """PDFium finds a page by passing all before it, so opening for each page would be quadratic."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._open()
        self.page_count = len(self._document)

    def page(self, index: int) -> Any:
        """PDFium keeps what it has parsed, so the file is opened anew now and then."""
        if self._pages_read * self._size > MOST_PARSED_BYTES * self.page_count:
            self._close()
            self._open()
        self._pages_read += 1
        try:
            return self._document[index]
        except pypdfium2.PdfiumError:
            raise RowError("the page is damaged") from None

    def _open(self) -> None:
        stream = open_content(self._content)
        self._size = stream.seek(0, os.SEEK_END)
        self._pages_read = 0
        try:
            self._document = pypdfium2.PdfDocument(stream, autoclose=True)
        except pypdfium2.PdfiumError as error:
            stream.close()
            cause = _REFUSALS.get(error.err_code, "the file is no PDF, or is damaged or cut short")
            raise RowError(cause) from None
        self._close = weakref.finalize(self, self._document.close)
        if self._document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            raise RowError(
                "the PDF is an XFA form, whose pages only ask for Adobe's reader; "
                "print it to a plain PDF there"
            )
        self._document.init_forms()


_last_pdf: LastFile[_OpenPdf] = LastFile()
atexit.register(_last_pdf.clear)  # or pypdfium2 would warn of it


def count_pages(content: Content) -> int:
    count = _OpenPdf(content).page_count
    if not count:
        raise RowError("the PDF has no pages")
    return count


def render_page(content: Content, decoding: Decoding) -> Image.Image:
    """A page that is too large for `decoding.dpi` gets a lower one."""
    assert decoding.dpi
    pdf = _last_pdf.get(content, None, lambda: _OpenPdf(content))
    with closing(pdf.page(decoding.frame)) as page:
        width, height = page.get_size()
        pixels = min(MOST_PAGE_PIXELS, decoding.limits.pixels)
        fitting = min(math.sqrt(pixels / (width * height)), LONGEST_SIDE / max(width, height))
        bitmap = page.render(scale=min(decoding.dpi / POINTS_AN_INCH, fitting), rev_byteorder=True)
        image: Image.Image = bitmap.to_pil().convert("RGB")
        return image
