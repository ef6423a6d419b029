"""One picture in other colour spaces, and the profiles and chunks that describe them."""

import itertools
import struct
import zlib

import numpy as np

from tests.support.media import picture

PHOTO = np.asarray(picture(0)) // 8 * 7 + 24  # clear of the edge of the gamut
# To XYZ under D50, as ICC profiles have them.
SRGB = [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]
ADOBE = [[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]]
P3 = [[0.5151, 0.292, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]]
REC_2020 = [[0.6735, 0.1657, 0.125], [0.279, 0.6753, 0.0456], [-0.0019, 0.03, 0.7969]]
PROPHOTO = [[0.7977, 0.1352, 0.0313], [0.288, 0.7119, 0.0001], [0, 0, 0.8249]]


def distance(one, other):
    """The mean difference in levels."""
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def light(levels, space=SRGB):
    """Of sRGB levels, in another space's primaries."""
    signal = np.asarray(levels) / 255
    linear = np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)
    return (linear @ np.linalg.solve(space, SRGB).T).clip(0)


def levels(signal, kind=np.uint8):
    return (np.clip(signal, 0, 1) * np.iinfo(kind).max).round().astype(kind)


def pq(linear):
    """With white at 203 nits."""
    power = (linear * 203 / 10_000) ** (2610 / 16384)
    return ((107 / 128 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(linear):
    """With white at 203 of 1,000 nits."""
    shown = linear * 0.203
    scene = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene > 1 / 12, upper, np.sqrt(3 * scene))


def _fixed(numbers):
    return b"".join(round(number * 65536).to_bytes(4, signed=True) for number in numbers)


def _profile(kind, tags):
    white = _fixed([0.9642, 1, 0.8249])
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white, **tags}
    table, bodies = len(tags).to_bytes(4), b""
    for name, body in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(bodies), len(body))
        bodies += body + bytes(-len(body) % 4)
    size = 128 + len(table) + len(bodies)
    header = struct.pack(">I4xB3x12s12x4s28x12s48x", size, 2, kind, b"acsp", white)
    return header + table + bodies


def _gamma(gamma):
    return struct.pack(">4s4xIH", b"curv", 1, round(gamma * 256))


def rgb_profile(space, gamma, cicp=None):
    tags = {b"cicp": b"cicp\0\0\0\0" + bytes([*cicp, 0, 1])} if cicp else {}
    for name, column in zip([b"r", b"g", b"b"], np.transpose(space), strict=True):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + _fixed(column), name + b"TRC": _gamma(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _gamma(gamma)})


def press_profile():
    """Of a press whose cyan ink prints middle grey, and whose other inks print black."""
    grid = b""
    for cyan, *others in itertools.product([0, 1], repeat=4):
        lightness = 0 if any(others) else 255 - 127 * cyan
        grid += bytes([lightness, 128, 128])
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + _fixed(np.eye(3).flat) + ramp * 4 + grid + ramp * 3
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def profile_chunk(profile):
    return chunk(b"iCCP", b"name\0\0" + zlib.compress(profile))


def png(values, *chunks, after=b""):
    """Of 8 or 16 bits and 1 to 4 channels, with chunks before and after the pixels."""
    values = np.atleast_3d(values)
    height, width, channels = values.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBB3x", width, height, 8 * values.itemsize, colour_type)
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in values)
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + b"".join(chunks)
    return start + chunk(b"IDAT", zlib.compress(rows)) + after + chunk(b"IEND", b"")
