from dataclasses import replace

import numpy as np
import pytest

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.decode import decode
from mmbatch.pipeline.media.pictures import pdf as pdf_module
from mmbatch.pipeline.media.pictures.pdf import MOST_PAGE_PIXELS, count_pages
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings
from tests.support.documents import form, locked_pdf, numbered_pdf, pdf


def rendered(content, page=0, dpi=144, **limits):
    decoding = Decoding(ImageSettings(), VideoSettings(), Limits(**limits), page, dpi=dpi)
    return np.asarray(decode("image", content, decoding))


def test_a_page_has_its_size_at_the_dpi_and_is_white_where_it_is_empty():
    pixels = rendered(pdf("a"))
    assert pixels.shape == (192, 144, 3)
    assert (pixels[0, 0].tolist(), pixels[0, -1].tolist()) == ([0] * 3, [255] * 3)
    assert rendered(pdf("a"), dpi=72).shape == (96, 72, 3)
    assert np.array_equal(rendered(pdf("a", "b"), page=1), rendered(pdf("b")))


@pytest.mark.parametrize(("degrees", "corner"), [(90, (0, -1)), (180, (-1, -1)), (270, (-1, 0))])
def test_a_turned_page_is_shown_turned(degrees, corner):
    pixels = rendered(pdf("a", page=f"/Rotate {degrees}"))
    assert pixels.shape[:2] == ((192, 144) if degrees == 180 else (144, 192))
    assert (pixels[corner].max(), pixels[0, 0].min()) == (0, 255)


def test_a_filled_form_shows_its_values():
    ink = [(rendered(form(value))[132:].max(axis=2) < 100).sum() for value in ("", "Ada")]
    assert ink[0] == 0 < ink[1]


def test_a_huge_page_is_rendered_smaller():
    height, width, _ = rendered(pdf("a", size=(14_400, 14_400)), pixels=1_000_000).shape
    assert height == width == pytest.approx(1000, abs=1)
    assert Limits().pixels > MOST_PAGE_PIXELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (locked_pdf(), "needs a password"),
        (pdf("a")[:200], "damaged or cut short"),
        (b"<html>Not found</html>", "no PDF"),
        (pdf("a", catalog="/NeedsRendering true /AcroForm << /XFA [] >>"), "XFA form"),
    ],
)
def test_a_pdf_that_cannot_be_shown_says_why(content, cause):
    with pytest.raises(RowError, match=cause):
        count_pages(content)


@pytest.mark.parametrize(("most_bytes", "openings"), [(1 << 20, 1), (3000, 4)])
def test_a_document_stays_open_for_its_pages_within_a_cap(monkeypatch, most_bytes, openings):
    opened = []
    open_content = pdf_module.open_content
    monkeypatch.setattr(
        pdf_module, "open_content", lambda one: opened.append(1) or open_content(one)
    )
    monkeypatch.setattr(pdf_module, "MOST_PARSED_BYTES", most_bytes)
    content = numbered_pdf(40, str(openings))
    decoding = Decoding(ImageSettings(), VideoSettings(), Limits(), dpi=72)
    pages = [pdf_module.render_page(content, replace(decoding, frame=page)) for page in range(40)]
    assert len({page.tobytes() for page in pages}) == 40
    assert len(opened) == openings
