"""Reads arrays of pixels and of samples, and writes each as an uncompressed PNG or WAV file.

The files are written here, and not by Pillow or FFmpeg, because their bytes make the request hash.
"""

import json
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mmbatch.models.errors import RowError

Array = NDArray[Any]

MOST_NUMBERS = 256  # in a list that still counts as text
MOST_SOUND_CHANNELS = 8
RATES = range(1000, 768_001)
LOUDEST_FLOAT = 8.0  # decoders and resamplers overshoot 1 a little
_SAMPLE_KEYS = ("array", "raw", "samples", "waveform", "audio", "data")
_RATE_KEYS = ("sampling_rate", "sample_rate", "samplerate", "sr", "rate")
_CHANNEL_KEYS = ("channel", "channels", "nChannels")
_COLOUR_CHANNELS = (1, 3, 4)
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channels
_DEFLATE_BLOCK = 65_535


class Picture(NamedTuple):
    pixels: Array  # height, width, channels
    profile: bytes | None = None  # ICC


class Recording(NamedTuple):
    samples: Array
    rate: Any


def has_arrays(arrow_type: pa.DataType) -> bool:
    """Whether there are lists of numbers in it, at any depth."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if pa.types.is_struct(arrow_type):
        return any(has_arrays(field.type) for field in arrow_type)
    if not _is_list(arrow_type):
        return False
    return _is_number(arrow_type.value_type) or has_arrays(arrow_type.value_type)


def array_cells_of(column: pa.Array, field: pa.Field) -> list[Any]:
    """With numpy arrays for lists of numbers, which as Python's would take gigabytes."""
    return [_value_of(scalar, field) for scalar in column]


def as_array(value: Any) -> Array | None:
    """None unless the value is an array, or lists of numbers that make one."""
    if isinstance(value, dict):
        return _tensor_in(value)
    if not isinstance(value, list):
        return value if isinstance(value, np.ndarray) else None
    first: Any = value
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, int | float):
        return None
    try:
        array = np.array(value)
    except ValueError:  # lists of unequal length
        return None
    return array if array.dtype.kind in "biuf" else None


def recording_in(cell: dict[str, Any]) -> Recording | None:
    rate_keys = [key for key in _RATE_KEYS if key in cell]
    if not rate_keys:
        return None
    for key in _SAMPLE_KEYS:
        samples = as_array(cell.get(key))
        if samples is not None and (key == "array" or samples.size > MOST_NUMBERS):
            return Recording(samples, cell[rate_keys[0]])
    return None


def picture_in(cell: dict[str, Any]) -> Picture | None:
    """From the image structs of Daft and Spark."""
    channel_keys = [key for key in _CHANNEL_KEYS if key in cell]
    if not channel_keys or not cell.keys() >= {"data", "height", "width"}:
        return None
    if cell["height"] is None and cell.get("shape") is not None:  # an array, in a column with both
        return None
    is_spark = "nChannels" in cell
    pixels = as_array(cell["data"])
    if is_spark and isinstance(cell["data"], bytes):
        pixels = np.frombuffer(cell["data"], np.uint8)
    if pixels is None:
        return None
    if not pixels.size:
        raise RowError("the image has no pixels; it could not be read when the table was made")
    pixels = _reshaped(pixels, [cell["height"], cell["width"], cell[channel_keys[0]]])
    if is_spark and pixels.shape[2] >= 3:  # blue comes first
        pixels = np.concatenate([pixels[..., 2::-1], pixels[..., 3:]], axis=2)
    return Picture(pixels, cell.get("icc_profile"))


def pictures_in(array: Array) -> list[Picture]:
    """The shape tells where the channels are. Four axes are several pictures."""
    shape = array.shape
    if array.ndim == 4:
        return [picture for frame in array for picture in pictures_in(frame)]
    if array.ndim < 2 or (array.ndim == 2 and min(shape) <= MOST_SOUND_CHANNELS):
        raise RowError(
            f"an array of shape {shape} has no sampling rate, and no height and width; give "
            "samples as {array, sampling_rate}, and pixels as height x width x channels"
        )
    if array.ndim == 2:
        return [Picture(array[..., None])]
    channels_first = shape[0] in _COLOUR_CHANNELS
    channels_last = shape[-1] in _COLOUR_CHANNELS
    if array.ndim > 4 or channels_first == channels_last:
        raise RowError(f"an array of shape {shape} doesn't show which axis has the colours")
    return [Picture(array if channels_last else np.moveaxis(array, 0, 2))]


def is_surely_pixels(array: Array) -> bool:
    """Other arrays may as well be embeddings, grids or coordinates."""
    if array.ndim not in (3, 4) or array.dtype.kind not in "iu":
        return False
    shape = array.shape[-3:]
    has_colours = shape[0] in _COLOUR_CHANNELS or shape[2] in _COLOUR_CHANNELS
    has_area = sorted(shape)[1] >= 8
    return has_colours and has_area and bool(array.size and array.min() >= 0 and array.max() < 256)


def png_of(picture: Picture) -> bytes:
    height, width, channels = picture.pixels.shape
    if not height or not width or channels not in _PNG_COLOUR_TYPES:
        raise RowError(f"an array of shape {picture.pixels.shape} is no image")
    lines = np.zeros((height, 1 + width * channels), np.uint8)  # each begins with its filter, 0
    lines[:, 1:] = _as_8_bit(picture.pixels).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels])
    chunks = [b"IHDR" + header]
    if isinstance(picture.profile, bytes):
        chunks.append(b"iCCPICC\0\0" + _stored(picture.profile))
    chunks += [b"IDAT" + _stored(lines.tobytes()), b"IEND"]
    pieces = [b"\x89PNG\r\n\x1a\n"]
    for chunk in chunks:
        pieces += [(len(chunk) - 4).to_bytes(4), chunk, zlib.crc32(chunk).to_bytes(4)]
    return b"".join(pieces)


def wav_of(recording: Recording) -> bytes:
    samples, rate = recording
    if isinstance(rate, str) and rate.isdecimal() and len(rate) < 10:
        rate = int(rate)
    if not isinstance(rate, int | float) or not RATES.start <= rate < RATES.stop:
        raise RowError(f"the samples need a sampling rate from {RATES[0]} to {RATES[-1]}")
    if not samples.size:
        raise RowError("the array has no samples")
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or min(samples.shape) > MOST_SOUND_CHANNELS:
        raise RowError(f"samples of shape {samples.shape} don't show which axis has the channels")
    if samples.shape[0] < samples.shape[1]:
        samples = samples.T
    samples = _as_wav_samples(samples)
    if samples.nbytes >= 2**32 - 36:
        raise RowError("the samples take more than 4 GB; give the recording as a file")
    code = 3 if samples.dtype.kind == "f" else 1
    channels = samples.shape[1]
    frame = channels * samples.itemsize
    rate = round(rate)
    form = struct.pack("<HHIIHH", code, channels, rate, rate * frame, frame, 8 * samples.itemsize)
    header = struct.pack("<4sI8sI", b"RIFF", 36 + samples.nbytes, b"WAVEfmt ", len(form))
    return header + form + struct.pack("<4sI", b"data", samples.nbytes) + samples.tobytes()


def _value_of(scalar: pa.Scalar, field: pa.Field) -> Any:
    if not scalar.is_valid:
        return None
    if not has_arrays(scalar.type):
        return scalar.as_py()
    if isinstance(scalar, pa.FixedShapeTensorScalar):
        array = _reshaped(_numbers_of(scalar.value.values), scalar.type.shape)
        # These two only move the channels to the other end, and pyarrow writes one for the other.
        if scalar.type.permutation in ([1, 2, 0], [2, 0, 1]):
            return array
        return array.transpose(scalar.type.permutation or range(array.ndim))
    if isinstance(scalar, pa.ExtensionScalar):
        scalar = scalar.value
    if isinstance(scalar, pa.StructScalar):
        return {inner.name: _value_of(scalar[i], inner) for i, inner in enumerate(scalar.type)}
    shape = [len(scalar.values)]
    values = scalar.values
    while _is_list(values.type) and len(values) and not values.null_count:
        lengths = values.value_lengths().unique()
        if len(lengths) > 1:
            break
        shape.append(lengths[0].as_py())
        values = values.flatten()
    if not _is_number(values.type):
        return array_cells_of(scalar.values, scalar.type.value_field)
    return _reshaped(_numbers_of(values), _noted_shape(field) or shape)


def _numbers_of(values: pa.Array) -> Array:
    return np.asarray(values.to_numpy(zero_copy_only=False))  # a null becomes NaN


def _noted_shape(field: pa.Field) -> list[Any] | None:
    """Ray and Daft keep a tensor flat, with its shape in the type. Ray's may be a pickle."""
    note = (field.metadata or {}).get(b"ARROW:extension:metadata", b"")
    if isinstance(field.type, pa.ExtensionType):
        if hasattr(field.type, "shape"):
            return list(field.type.shape) if None not in field.type.shape else None
        note = field.type.__arrow_ext_serialize__()
    try:
        noted = json.loads(note)
        if isinstance(noted, list):
            return noted if all(isinstance(side, int) for side in noted) else None
        noted = noted.get("datatype", noted)
        if "FixedShapeImage" in noted:
            return [*noted["FixedShapeImage"][1:], -1]
        return list(noted["FixedShapeTensor"][1])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _tensor_in(cell: dict[str, Any]) -> Array | None:
    """Arrow, Ray and Daft keep tensors of varying shape as `{data, shape}`."""
    # A column that mixes kinds of struct gives each cell all their fields, the others' as nulls.
    if {key for key, value in cell.items() if value is not None} != {"data", "shape"}:
        return None
    data, shape = as_array(cell["data"]), as_array(cell["shape"])
    if data is None or shape is None:
        return None
    return _reshaped(data, shape.tolist())


def _reshaped(array: Array, shape: list[Any]) -> Array:
    try:
        return array.reshape(shape)
    except (ValueError, TypeError):
        raise RowError(f"the array's {array.size} numbers don't fit its stated shape") from None


def _as_8_bit(pixels: Array) -> Array:
    low, high = pixels.min(), pixels.max()
    is_fraction = pixels.dtype.kind in "bf"
    if is_fraction and 0 <= low <= high <= 1:
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    if 0 <= low <= high <= 255 and _is_whole(pixels):
        return pixels.astype(np.uint8, copy=False)
    raise RowError(
        f"the array's pixels run from {low:g} to {high:g}; give whole numbers from 0 to 255, "
        "or fractions from 0 to 1"
    )


def _as_wav_samples(samples: Array) -> Array:
    """As 16-bit integers where that loses nothing, so that equal sounds are one item."""
    low, high = float(samples.min()), float(samples.max())
    if not np.isfinite([low, high]).all():
        raise RowError("the array has samples that are not numbers")
    peak = max(-low, high + 1)
    floats = samples.astype(np.float32)
    if samples.dtype.kind == "u":  # silence is half-way up
        floats = floats / 2.0 ** (8 * samples.itemsize - 1) - 1
    elif samples.dtype.kind == "i" or max(-low, high) > LOUDEST_FLOAT:
        if peak > 2**31 or not _is_whole(samples):
            raise RowError(
                f"the array's samples run from {low:g} to {high:g}; give fractions from -1 to 1, "
                "or 16-bit or 32-bit integers"
            )
        if samples.dtype == np.int8:
            floats /= 2**7
        else:
            floats /= 2**15 if peak <= 2**15 else 2**31
    scaled = floats * 2**15
    if scaled.min() >= -(2**15) and scaled.max() < 2**15 and _is_whole(scaled):
        return scaled.astype("<i2")
    return floats.astype("<f4", copy=False)


def _is_whole(array: Array) -> bool:
    return array.dtype.kind != "f" or np.array_equal(array, np.rint(array))


def _stored(data: bytes) -> bytes:
    """A zlib stream without compression. zlib's own block sizes differ between its builds."""
    pieces = [b"\x78\x01"]
    for start in range(0, len(data), _DEFLATE_BLOCK):
        block = data[start : start + _DEFLATE_BLOCK]
        is_last = start + _DEFLATE_BLOCK >= len(data)
        pieces += [struct.pack("<?HH", is_last, len(block), len(block) ^ 0xFFFF), block]
    return b"".join([*pieces, zlib.adler32(data).to_bytes(4)])


def _is_list(arrow_type: pa.DataType) -> bool:
    return hasattr(arrow_type, "value_field") and not pa.types.is_map(arrow_type)


def _is_number(arrow_type: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return any(check(arrow_type) for check in checks)
