"""Renders a PDF's pages as a viewer shows them: turned, with their annotations and filled forms."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pypdfium2
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.settings import Decoding

POINTS_AN_INCH = 72
MOST_PAGE_PIXELS = 40_000_000  # A0 at 144 dpi, or A4 at 600; every model shrinks it further
LONGEST_SIDE = 30_000
_REFUSALS = {
    pypdfium2.raw.FPDF_ERR_PASSWORD: "the PDF needs a password; save a copy without one",
    pypdfium2.raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that can't be read",
}


def count_pages(content: Content) -> int:
    with _opened(content) as document:
        if not len(document):
            raise RowError("the PDF has no pages")
        return len(document)


def render_page(content: Content, decoding: Decoding) -> Image.Image:
    """A page that is too large for `decoding.dpi` gets a lower one."""
    assert decoding.dpi
    with _opened(content) as document:
        document.init_forms()
        try:
            page = document[decoding.frame]
        except pypdfium2.PdfiumError:
            raise RowError("the page is damaged") from None
        width, height = page.get_size()
        pixels = min(MOST_PAGE_PIXELS, decoding.limits.pixels)
        fitting = min(math.sqrt(pixels / (width * height)), LONGEST_SIDE / max(width, height))
        bitmap = page.render(scale=min(decoding.dpi / POINTS_AN_INCH, fitting), rev_byteorder=True)
        image: Image.Image = bitmap.to_pil().convert("RGB")
        return image


@contextmanager
def _opened(content: Content) -> Iterator[Any]:
    with open_content(content) as stream:
        try:
            document = pypdfium2.PdfDocument(stream)
        except pypdfium2.PdfiumError as error:
            cause = _REFUSALS.get(error.err_code, "the file is no PDF, or is damaged or cut short")
            raise RowError(cause) from None
        try:
            if document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise RowError(
                    "the PDF is an XFA form, whose pages only ask for Adobe's reader; "
                    "print it to a plain PDF there"
                )
            yield document
        finally:
            document.close()
