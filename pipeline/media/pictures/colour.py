"""Brings colours that are far from sRGB, and HDR, to sRGB. Those near it stay as they are.

A file describes its colours by an ICC profile, by the codes of ITU-T H.273, or by a gamma and
chromaticities. Each becomes a `Conversion`, which is tried on sample colours to see if it matters.
"""

import io
import itertools
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Conversion = Callable[[Image.Image], Image.Image]  # to RGB, from RGB or from CMYK
Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue
Values = NDArray[np.floating]
Curve = Callable[[Values], Values]  # from a signal of 0 to 1, to light with white at 1

# Mean errors, in levels of 255, past which a description is far from sRGB.
FAR_GREYS = 20  # gamma 1.8 is off by 13, and linear light by 50
FAR_COLOURS = 14  # beyond what its greys explain: Adobe RGB is off by 10, and Rec. 2020 by 19

D65 = (0.3127, 0.329)
SRGB = (*D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
REC_2020 = (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
P3_CORNERS = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# The other codes of H.273 are as good as sRGB.
PRIMARIES = {9: REC_2020, 11: (0.314, 0.351, *P3_CORNERS), 12: (*D65, *P3_CORNERS)}
UNSPECIFIED, LINEAR, LOG_100, LOG_316, PQ, HLG = 2, 8, 9, 10, 16, 18
HDR = (PQ, HLG)

WHITE_NITS = 203  # paper white in HDR, by ITU-R BT.2408
KNEE = 0.6  # light below this is kept, and what is above shares the rest of the range
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
STEPS = 65_535
PIXELS_AT_ONCE = 1 << 14  # few enough to stay in the cache, and on one thread


@lru_cache(maxsize=16)
def profile_conversion(profile: bytes, mode: str) -> Conversion | None:
    """For pixels in L, RGB or CMYK. Viewers ignore a profile that is broken or for another mode."""
    codes = profile.partition(b"cicp\0\0\0\0")[2][:2]
    if len(codes) == 2 and codes[1] in HDR and mode != "CMYK":
        return coded_conversion(*codes)
    try:
        # Without optimisation, the darkest levels of a linear grey stay apart.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform.apply
    if mode == "L":
        greys = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
        table = list(greys.getchannel("G").tobytes()) * 3
        return _if_far(lambda image: image.point(table))
    return _if_far(transform.apply)


@lru_cache(maxsize=16)
def coded_conversion(primaries: int, transfer: int) -> Conversion | None:
    if transfer in HDR:
        return partial(hdr_to_srgb, primaries=primaries, transfer=transfer)
    curves: dict[int, Curve] = {
        LINEAR: lambda signal: signal,
        LOG_100: lambda signal: 10 ** (2 * (signal - 1)),
        LOG_316: lambda signal: 10 ** (2.5 * (signal - 1)),
    }
    return _curve_conversion(curves.get(transfer, _srgb_light), PRIMARIES.get(primaries, SRGB))


def gamma_conversion(gamma: float | None, corners: Chromaticities | None) -> Conversion | None:
    """From a PNG's gAMA and cHRM. Values that no display has are ignored."""
    if not corners or not _spans_a_gamut(corners):
        corners = SRGB
    if gamma and 0.1 <= gamma <= 4:
        return _curve_conversion(lambda signal: signal ** (1 / gamma), corners)
    return _curve_conversion(_srgb_light, corners)


def hdr_to_srgb(
    pixels: Image.Image | NDArray[np.uint16], primaries: int, transfer: int
) -> Image.Image:
    """Highlights are compressed only as far as this picture's brightest ones need."""
    signal = np.asarray(pixels)
    table = _hdr_table(transfer, np.iinfo(signal.dtype).max)
    if primaries == UNSPECIFIED:
        matrix = _matrix_to_srgb(REC_2020)
    else:
        matrix = _matrix_to_srgb(PRIMARIES.get(primaries, SRGB))

    def light_of(levels: NDArray[np.integer]) -> Values:
        light = table.take(levels)
        if transfer == HLG:  # on the reference display of ITU-R BT.2100, with 1,000 nits
            luminance = light @ np.array([0.2627, 0.678, 0.0593], np.float32)
            light *= (1000 / WHITE_NITS * luminance**0.2)[:, None]
        return light @ matrix

    step = max(1, min(signal.shape[:2]) // 128)
    peak = float(np.quantile(_brightest(light_of(signal[::step, ::step].reshape(-1, 3))), 0.999))
    return _encoded(signal, lambda levels: _compressed(light_of(levels), peak))


def _if_far(conversion: Conversion) -> Conversion | None:
    def converted(levels: NDArray[np.integer]) -> NDArray[np.integer]:
        samples = Image.fromarray(levels.astype(np.uint8)[None])
        return np.asarray(conversion(samples), np.int64).reshape(-1, 3)

    greys = np.arange(256)
    tones = converted(np.stack([greys] * 3, axis=1))[:, 1]
    colours = np.array(list(itertools.product(range(64, 193, 32), repeat=3)))
    grey_error = np.abs(tones - greys).mean()
    colour_error = np.abs(converted(colours) - tones[colours]).mean()
    if grey_error > FAR_GREYS or colour_error > FAR_COLOURS:
        return conversion
    return None


def _curve_conversion(curve: Curve, corners: Chromaticities) -> Conversion | None:
    table = curve(np.linspace(0, 1, 256)).astype(np.float32)
    matrix = _matrix_to_srgb(corners)

    def convert(image: Image.Image) -> Image.Image:
        return _encoded(np.asarray(image), lambda levels: table.take(levels) @ matrix)

    return _if_far(convert)


def _encoded(
    signal: NDArray[np.integer], light_of: Callable[[NDArray[np.integer]], Values]
) -> Image.Image:
    """In pieces, so that a large picture is never held as floats."""
    levels = signal.reshape(-1, 3)
    result = np.empty(levels.shape, np.uint8)
    for start in range(0, len(levels), PIXELS_AT_ONCE):
        piece = slice(start, start + PIXELS_AT_ONCE)
        steps = light_of(levels[piece]).clip(0, 1) * STEPS + 0.5
        result[piece] = _srgb_levels().take(steps.astype(np.uint16))
    return Image.fromarray(result.reshape(signal.shape))


def _compressed(light: Values, peak: float) -> Values:
    """Reinhard's curve above the knee, ending at `peak`. One factor for a pixel keeps its hue."""
    if peak <= 1:
        return light
    brightest = np.maximum(_brightest(light), KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    most = (peak - KNEE) / (1 - KNEE)
    shown = KNEE + (1 - KNEE) * excess * (1 + excess / most**2) / (1 + excess)
    compressed: Values = light * (np.minimum(shown, 1) / brightest)[:, None]
    return compressed


def _brightest(light: Values) -> Values:
    brightest: Values = np.maximum(np.maximum(light[:, 0], light[:, 1]), light[:, 2])
    return brightest


def _srgb_light(signal: Values) -> Values:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    """The nearest level for each step of light."""
    borders = _srgb_light((np.arange(255) + 0.5) / 255)
    return np.searchsorted(borders, np.linspace(0, 1, STEPS + 1)).astype(np.uint8)


@cache
def _hdr_table(transfer: int, top_level: int) -> Values:
    """The curves of ITU-R BT.2100: the display's light for PQ, and the scene's for HLG."""
    signal = np.linspace(0, 1, top_level + 1)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / WHITE_NITS
    else:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    return np.asarray(light, np.float32)


def _matrix_to_srgb(corners: Chromaticities) -> Values:
    """For rows of linear RGB. White stays white."""
    return (np.linalg.inv(_to_cones(SRGB)) @ _to_cones(corners)).T.astype(np.float32)


def _to_cones(corners: Chromaticities) -> Values:
    """From linear RGB to the eye's three responses, scaled so that white gives ones."""
    x, y = np.reshape(corners, (4, 2)).T
    cones = BRADFORD @ np.stack([x, y, 1 - x - y])
    white, primaries = cones[:, 0], cones[:, 1:]
    matrix: Values = primaries * np.linalg.solve(primaries, white) / white[:, None]
    return matrix


def _spans_a_gamut(corners: Chromaticities) -> bool:
    """Whether white lies inside the triangle of red, green and blue."""
    points = np.reshape(corners, (4, 2))
    x, y = (points[1:] - points[0]).T
    return bool(points.max() <= 1 and (x * np.roll(y, -1) - y * np.roll(x, -1) > 0).all())
