"""The forms in which tools hand over media."""

import base64
import hashlib
import io
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageCms

from mmbatch import JobError
from mmbatch.pipeline.media.sound.audio import decode_audio
from mmbatch.pipeline.settings import Limits
from tests.support.media import melody, movie, photo, picture, saved, wav
from tests.support.scanning import scan

JPEG = saved(picture(0), "JPEG")
BASE64 = base64.b64encode(JPEG).decode()
PIXELS = np.asarray(picture(0))
SOUND = melody(0, 0.2)
STEREO = np.stack([SOUND, melody(1, 0.2)], axis=1)
INTEGERS = np.round(SOUND * 32768).astype(np.int16)


def pixels_of(content):
    return np.asarray(Image.open(io.BytesIO(content))).tolist()


FORMS = {
    "base64": BASE64,
    "URL-safe": base64.urlsafe_b64encode(JPEG).decode().rstrip("="),
    "in lines": base64.encodebytes(JPEG).decode().replace("\n", "\r\n"),
    "base64 as bytes": base64.encodebytes(JPEG),
    "data URL as bytes": f"data:image/jpeg;base64,{BASE64}".encode(),
    "data URL of no type": f"data:application/octet-stream;base64,{BASE64}",
    "Postgres": "\\x" + JPEG.hex(),
    "Postgres' COPY": "\\\\x" + JPEG.hex(),
    "SQL Server": "0x" + JPEG.hex().upper(),
    "hex": JPEG.hex(),
    "printed bytes": repr(JPEG),
    "printed base64": repr(BASE64.encode()),
    "printed struct": repr({"bytes": JPEG, "path": None}),
    "printed list": repr([BASE64]),
    "JSON": json.dumps({"bytes": BASE64, "path": "gone.jpg"}, indent=1),
    "bytes as numbers": {"bytes": list(JPEG), "path": None},
    "base64 for bytes": {"bytes": BASE64, "path": "gone.jpg"},
    "data": {"data": JPEG, "path": "gone.jpg", "height": 48, "width": 64, "channels": 3},
    "src": {"src": f"data:image/jpeg;base64,{BASE64}", "height": 48},
    "url": {"url": BASE64},
    "image_url": {"type": "image_url", "image_url": {"url": BASE64}},
    "source": {"type": "image", "source": {"type": "base64", "data": BASE64}},
}


@pytest.mark.parametrize("cell", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_files_bytes_and_is_not_kept(cell):
    found = scan({"x": [cell], "unused": [cell], "id": ["a"]})
    assert (found.kinds, found.parts, found.kept) == ({"x": "image"}, [[JPEG]], ["id"])


def test_base64_has_the_modality_of_its_bytes():
    files = {"a": wav(SOUND), "v": movie(0), "i": saved(picture(0, (1, 1)), "GIF")}
    found = scan({k: [base64.b64encode(v).decode()] for k, v in files.items()}, "{a}{v}{i}")
    assert found.kinds == {"a": "audio", "v": "video", "i": "image"}
    assert found.parts == [list(files.values())]


def test_base64_of_a_format_without_a_signature_needs_media():
    content = saved(picture(0), "PPM")
    table = {"x": [base64.b64encode(content).decode()]}
    with pytest.raises(JobError, match="holds base64"):
        scan(table)
    assert scan(table, media={"x": "image"}).parts == [[content]]


def test_damaged_base64_fails_alone():
    found = scan({"x": [BASE64[:300] + "!" + BASE64[300:], BASE64]})
    assert "base64 is not valid" in found.errors[0]
    assert found.parts[1] == [JPEG]


def test_lists_as_pandas_writes_them(tmp_path):
    files = [tmp_path / "a.jpg", tmp_path / "it's b.jpg"]
    for seed, file in enumerate(files):
        file.write_bytes(photo(seed))
    names = [file.name for file in files]
    frame = pd.DataFrame({"x": [names, np.array(names, object), [], [BASE64, BASE64]]})
    frame.to_csv(tmp_path / "a.tsv", sep="\t")
    assert scan(tmp_path / "a.tsv", "{x}?").parts == [
        *([*files, "?"], [*files, "?"], ["?"], [JPEG, JPEG, "?"])
    ]


@pytest.mark.parametrize(
    "cell",
    [picture(0), [picture(0)], SOUND, PIXELS, {"array": SOUND, "sampling_rate": 16_000}],
    ids=["image", "images", "samples", "pixels", "struct"],
)
def test_what_pandas_prints_without_its_data_is_refused(tmp_path, cell):
    pd.DataFrame([{"id": 1, "x": cell}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(JobError, match="save the table as Parquet"):
        scan(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("array", "twin"),
    [
        (SOUND, SOUND),
        (SOUND.astype(np.float64), SOUND),
        (INTEGERS, SOUND),
        (INTEGERS.tolist(), SOUND),
        (INTEGERS.astype(np.float32), SOUND),
        (INTEGERS.astype(np.int32) << 16, SOUND),
        (((INTEGERS >> 8) + 128).astype(np.uint8), (INTEGERS >> 8) / 128),
        ([SOUND.tolist()], SOUND),
        (STEREO.tolist(), STEREO),
        (STEREO.T.tolist(), STEREO),
    ],
    ids=range(10),
)
def test_samples_give_the_wav_of_their_sound(array, twin):
    cell = {"path": "gone.flac", "array": array, "sampling_rate": 8000}
    found = scan({"x": [cell], "unused": [cell]})
    assert (found.kinds, found.parts, found.kept) == ({"x": "audio"}, [[wav(twin, 8000)]], [])


def test_samples_in_json_keep_their_precision(tmp_path):
    samples = SOUND / np.float32(3)
    cell = {"array": samples.tolist(), "sampling_rate": 16_000}
    row = {"x": cell, "y": json.dumps(cell), "z": repr({"path": None, **cell})}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    ((first, second, third),) = scan(tmp_path / "a.jsonl", "{x}{y}{z}").parts
    assert first == second == third
    assert decode_audio(first, Limits()).tolist() == samples.tolist()


def test_bad_samples_fail_alone():
    arrays = [[0.5, float("nan")], [0.5, None], [], [0.5, 900.5], [0.5], [0.5]]
    rates = [8000, 8000, 8000, 8000, None, 8000]
    cells = [{"array": a, "sampling_rate": rate} for a, rate in zip(arrays, rates, strict=True)]
    errors = scan({"x": cells}).errors
    causes = ["not numbers", "not numbers", "no samples", "to 900.5", "sampling rate"]
    assert [cause in error for cause, error in zip(causes, errors, strict=False)] == [True] * 5
    assert errors[5] is None


@pytest.mark.parametrize("cell", [SOUND, STEREO.T.tolist(), json.dumps(SOUND.tolist())], ids="123")
def test_samples_without_a_rate_are_refused(cell):
    with pytest.raises(JobError, match=r"of type (list|string).*\{array, sampling_rate\}"):
        scan({"x": [cell]})
    assert "{array, sampling_rate}" in scan({"x": [cell]}, media={"x": "audio"}).errors[0]


def noted(name, note):
    """A flat tensor, as it is read where its library is not imported."""
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": json.dumps(note)}
    field = pa.field("x", pa.large_list(pa.uint8()), metadata=metadata)
    return pa.table([[PIXELS.ravel()]], schema=pa.schema([field]))


def tensor_tables():
    flat, planes = PIXELS.ravel(), PIXELS.transpose(2, 0, 1).copy()
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray
    features = datasets.Features(x=datasets.Array3D(PIXELS.shape, "uint8"))
    spark = {"origin": "file:///gone.jpg", "height": 48, "width": 64, "nChannels": 3, "mode": 16}
    columns = {
        "lists": [PIXELS.tolist()],
        "JSON": [json.dumps(PIXELS.tolist())],
        "Arrow": tensor(np.stack([PIXELS])),
        "channels first": tensor(np.stack([planes])),
        "permuted": tensor(np.stack([planes]).transpose(0, 2, 3, 1)),
        "on its side": tensor(np.stack([PIXELS.swapaxes(0, 1).copy()]).swapaxes(1, 2)),
        "no permutation": pa.array([flat], pa.fixed_shape_tensor(pa.uint8(), PIXELS.shape)),
        "any shape": [{"data": flat, "shape": PIXELS.shape}],
        "Daft": [{"data": flat, "channel": 3, "height": 48, "width": 64, "mode": 3}],
        "Spark": [{**spark, "data": PIXELS[..., ::-1].tobytes()}],
    }
    daft = "daft.super_extension"
    return {name: pa.table({"x": column}) for name, column in columns.items()} | {
        "datasets": datasets.Dataset.from_dict({"x": [PIXELS]}, features).data.table,
        "Ray": noted("ray.data.arrow_tensor_v2", [48, 64, 3]),
        "Daft's fixed image": noted(daft, {"datatype": {"FixedShapeImage": ["RGB", 48, 64]}}),
        "Daft's fixed tensor": noted(daft, {"FixedShapeTensor": ["UInt8", [48, 64, 3]]}),
    }


@pytest.mark.parametrize("name", tensor_tables())
def test_tensors_give_their_pixels(tmp_path, name):
    table = tensor_tables()[name]
    pq.write_table(table, tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        found = scan(source)
        assert (found.kinds, found.kept) == ({"x": "image"}, [])
        assert pixels_of(found.parts[0][0]) == PIXELS.tolist()
    assert scan(table, "?").kept == []


def test_the_bytes_of_an_array_never_change():
    """They make its request hash. The picture takes several of zlib's blocks."""
    pixels = np.arange(200 * 150 * 3).reshape(200, 150, 3) % 251
    sound = {"array": np.arange(300) / 1000, "sampling_rate": 8000}
    ((png, wave),) = scan({"x": [pixels.tolist()], "y": [sound]}, "{x}{y}").parts
    assert pixels_of(png) == pixels.tolist()
    assert hashlib.sha256(png + wave).hexdigest()[:16] == "cf15b9fda7658185"


def test_floats_and_grids_are_pixels_only_by_their_name():
    grey = PIXELS[..., 0]
    for array, expected in [(PIXELS / 255, PIXELS), (PIXELS * 1.0, PIXELS), (grey, grey)]:
        table = {"image": [array.tolist()], "x": [array.tolist()]}
        found = scan(table, "{image}")
        assert (pixels_of(found.parts[0][0]), found.kept) == (expected.tolist(), ["x"])
        with pytest.raises(JobError, match="holds an array of numbers"):
            scan(table)


def test_ambiguous_pixels_fail_alone():
    arrays = [PIXELS / 128 - 1, PIXELS[:3] / 255, PIXELS / 255]
    errors = scan({"image": [array.tolist() for array in arrays]}, "{image}").errors
    assert "pixels run from -1" in errors[0]
    assert "shape (3, 64, 3)" in errors[1]
    assert errors[2] is None


def test_four_axes_are_several_images():
    frames = np.stack([PIXELS, PIXELS[::-1]])
    found = scan(
        {"video": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([frames]))}, "{video}"
    )
    assert found.kinds == {"video": "image"}
    assert list(map(pixels_of, found.parts[0])) == frames.tolist()


def test_objects_in_a_frame(tmp_path):
    (tmp_path / "a.png").write_bytes(photo(0))
    exif = Image.Exif()
    exif[0x112] = 3
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    turned = saved(picture(0).rotate(180), exif=exif, icc_profile=profile)
    images = [Image.open(io.BytesIO(content)) for content in (turned, photo(0)[:200])]
    images += [picture(0).convert(mode) for mode in ("LA", "CMYK")]
    frame = pd.DataFrame(
        {
            "x": images,
            "arrays": [PIXELS, PIXELS[:20], None, PIXELS],
            "sound": [{"array": STEREO.T, "sampling_rate": 16_000}] * 4,
            "file": [tmp_path / "a.png"] * 4,
        }
    )
    found = scan(frame, "{x}{arrays}{sound}{file}")
    image, array, sound, file = found.parts[0]
    assert pixels_of(image) == pixels_of(array) == PIXELS.tolist()
    assert Image.open(io.BytesIO(image)).info["icc_profile"] == profile
    assert (sound, file, found.kept) == (wav(STEREO), tmp_path / "a.png", ["file"])
    assert "no pixels" in found.errors[1]
    for row in (2, 3):
        assert pixels_of(found.parts[row][0]) == np.asarray(images[row]).tolist()
    assert frame["x"][0] is images[0]


def test_an_array_is_answered_like_its_file(jobs):
    rows = [{"image": cell, "question": "Why?"} for cell in (photo(0), PIXELS.tolist())]
    as_file, as_array = (jobs.run([row]) for row in rows)
    assert as_array.first_logits(0).tolist() == pytest.approx(as_file.first_logits(0).tolist())
