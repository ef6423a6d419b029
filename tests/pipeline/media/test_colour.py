import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.pipeline.media.test_image import pixels
from tests.support import colours
from tests.support.colours import (
    ADOBE,
    P3,
    PHOTO,
    PROPHOTO,
    REC_2020,
    SRGB,
    chunk,
    distance,
    grey_profile,
    levels,
    light,
    png,
    profile_chunk,
    rgb_profile,
)
from tests.support.media import saved

EXACT = {
    "PNG": {},
    "TIFF": {},
    "WEBP": {"lossless": True},
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "HEIF": {"quality": -1, "chroma": 444},
}
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
LINEAR = chunk(b"gAMA", (100_000).to_bytes(4))


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize(("space", "gamma"), [(PROPHOTO, 1.8), (REC_2020, 2.2), (SRGB, 1)])
def test_a_far_profile_is_converted(space, gamma, kind):
    stored = Image.fromarray(levels(light(PHOTO, space) ** (1 / gamma)))
    content = saved(stored, kind, icc_profile=rgb_profile(space, gamma), **EXACT[kind])
    assert distance(pixels(content), PHOTO) < 2 < 8 < distance(stored, PHOTO)


@pytest.mark.parametrize(
    "note",
    [
        *(profile_chunk(rgb_profile(*one)) for one in [(ADOBE, 2.2), (P3, 2.2), (SRGB, 1.8)]),
        chunk(b"cICP", bytes([12, 13, 0, 1])),
        chunk(b"gAMA", (45_455).to_bytes(4)),
        chunk(b"sRGB", b"\0") + LINEAR,
        profile_chunk(rgb_profile(ADOBE, 2.2)) + LINEAR,
        # Broken ones, and those for other pixels.
        chunk(b"gAMA", bytes(4)) + chunk(b"cHRM", bytes(32)),
        LINEAR[:-1] + b"?",
        profile_chunk(rgb_profile(PROPHOTO, 1.8)[:200]),
        profile_chunk(b"no profile"),
        profile_chunk(grey_profile(1)),
        profile_chunk(colours.press_profile()),
    ],
    ids=range(13),
)
def test_a_near_or_unusable_description_changes_nothing(note):
    assert np.array_equal(pixels(png(PHOTO, note)), PHOTO)


def test_png_chromaticities():
    corners = (34570, 35850, 73470, 26530, 15960, 84040, 3660, 10)
    notes = chunk(b"gAMA", (55_556).to_bytes(4)), chunk(b"cHRM", struct.pack(">8I", *corners))
    assert distance(pixels(png(levels(light(PHOTO, PROPHOTO) ** (1 / 1.8)), *notes)), PHOTO) < 1


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("by_profile", [False, True])
def test_sixteen_linear_bits_keep_their_shadows(channels, by_profile):
    values = levels(light(RAMP), np.uint16)[..., : 1 if channels < 3 else 3]
    if channels % 2 == 0:
        values = np.dstack([values, np.full((16, 16), 65535, np.uint16)])
    profile = grey_profile(1) if channels < 3 else rgb_profile(SRGB, 1)
    shown = pixels(png(values, profile_chunk(profile) if by_profile else LINEAR))
    assert np.abs(shown.astype(int) - RAMP).max() <= 1


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflated", [False, True])
def test_a_sixteen_bit_tiff(order, deflated):
    profile = rgb_profile(SRGB, 1)
    strip = levels(light(RAMP), np.uint16).astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: 16, 257: 16, 258: 16, 259: 8 if deflated else 1, 262: 2}
    tags |= {273: 200 + len(profile), 277: 3, 278: 16, 279: len(strip)}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags) + 1)
    head += b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    head += struct.pack(f"{order}HHII", 34675, 7, len(profile), 200)
    shown = pixels(head.ljust(200, b"\0") + profile + strip)
    assert np.abs(shown.astype(int) - RAMP).max() <= 1


def test_a_profile_holds_for_a_palette_and_under_alpha():
    profile = rgb_profile(SRGB, 1)
    clear_and_grey = np.array([[[0, 0, 0, 0], [55, 55, 55, 255]]], np.uint8)
    image = Image.fromarray(clear_and_grey)
    for one in (image, image.quantize()):
        assert pixels(saved(one, icc_profile=profile))[0, :, 0].tolist() == [255, 128]


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_cmyk_follows_its_profile(kind):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert pixels(saved(cyan, kind))[0, 0].tolist() == [0, 255, 255]
    printed = pixels(saved(cyan, kind, icc_profile=colours.press_profile()))
    assert printed[0, 0].tolist() == pytest.approx([119] * 3, abs=2)


def test_lab():
    spaces = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.buildTransform(*spaces, "RGB", "LAB").apply(Image.fromarray(PHOTO))
    assert distance(pixels(saved(lab, "TIFF")), PHOTO) < 1


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIF", "JPEG"])
@pytest.mark.parametrize(("transfer", "curve"), [(16, colours.pq), (18, colours.hlg)])
def test_hdr_stills(kind, transfer, curve):
    signal = curve(light(PHOTO, REC_2020))
    image, options = Image.fromarray(levels(signal)), EXACT[kind]
    if kind == "PNG":
        content = png(levels(signal, np.uint16), chunk(b"cICP", bytes([9, transfer, 0, 1])))
    elif kind == "JPEG":
        content = saved(image, kind, icc_profile=rgb_profile(P3, 2.2, (9, transfer)), **options)
    else:
        codes = struct.pack(">4sHH", b"nclx", 9, transfer)
        content = saved(image, kind, **options).replace(b"nclx\0\1\0\x0d", codes)
    assert distance(pixels(content), PHOTO) < (1.5 if kind == "PNG" else 4.5)  # 8 bits are few


def test_hdr_highlights_stay_apart_and_middle_tones_stay():
    greys = np.array([0.216, 1, 2, 4]).repeat(3).reshape(1, 4, 3)
    content = png(levels(colours.pq(greys), np.uint16), chunk(b"cICP", bytes([9, 16, 0, 1])))
    assert pixels(content)[0, :, 0].tolist() == pytest.approx([128, 232, 247, 255], abs=1)
