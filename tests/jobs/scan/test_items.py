"""Cells that are several items, lists that are one, and copies of a file."""

import struct

import fsspec
import pytest
from PIL import Image, TiffImagePlugin

from mmbatch.jobs.run.feeding.delivery import Delivery
from mmbatch.jobs.run.ingest import Ingestion
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.pictures.pages import page_frames
from tests.jobs.scan.test_messages import ask, text, user
from tests.support.jobs import assert_matches, chat_of
from tests.support.media import clip, movie, photo, picture, saved
from tests.support.scanning import scan


def tiff(count, **options):
    others = [picture(seed) for seed in range(1, count)]
    return saved(picture(0), "TIFF", save_all=True, append_images=others, **options)


def test_every_page_of_a_tiff_is_seen(jobs, tmp_path):
    (tmp_path / "pages.tif").write_bytes(tiff(3))
    chat = chat_of(photo(0), photo(1), photo(2), "Why?")
    fsspec.filesystem("memory").pipe("/pages.tif", tiff(3))
    for cell in (tiff(3), str(tmp_path / "pages.tif"), "memory://pages.tif"):
        result = jobs.run([{"image": cell, "question": "Why?"}])
        assert_matches(result, jobs.model, [chat])
    assert result.report["store_hits"] == 3


def test_pages_change_no_request_hash(jobs, monkeypatch):
    """So the answers that an earlier release gave to the first page stay."""
    rows = [{"image": tiff(2), "question": "Why?"}]
    whole = jobs.run(rows)
    monkeypatch.setattr("mmbatch.jobs.scan.multipart.page_frames", lambda content: [0])
    first_only = jobs.run(rows)
    assert whole.column("prompt_tokens") > first_only.column("prompt_tokens")
    assert whole.column("request_hash") == first_only.column("request_hash")


@pytest.mark.parametrize("big_tiff", [False, True])
def test_previews_and_masks_are_no_pages(tmp_path, big_tiff):
    with TiffImagePlugin.AppendingTiffWriter(str(tmp_path / "a.tif"), True) as file:
        for subfile_type in (1, 2, 4, 0):
            picture(0).save(file, "TIFF", tiffinfo={254: subfile_type}, big_tiff=big_tiff)
            file.newFrame()
    assert page_frames(tmp_path / "a.tif") == [1, 3]


def test_a_tiff_s_links_may_be_wrong():
    content = bytearray(tiff(1))
    (first,) = struct.unpack_from("<I", content, 4)
    link = first + 2 + 12 * struct.unpack_from("<H", content, first)[0]
    for stray in (first, len(content) - 1):
        struct.pack_into("<I", content, link, stray)
        assert page_frames(bytes(content)) == [0]
    with pytest.raises(RowError, match="page 3 is missing"):
        page_frames(tiff(3)[: len(tiff(2))])


def test_too_many_pages_are_refused():
    dot = Image.new("L", (1, 1))
    with pytest.raises(RowError, match="over 1000 pages"):
        page_frames(saved(dot, "TIFF", save_all=True, append_images=[dot] * 1000))


@pytest.mark.parametrize("video", [{"fps": 2}, {"fps": 2, "max_frames": 2}])
def test_a_list_of_frames_is_one_clip(jobs, tmp_path, video):
    names = [str(tmp_path / f"{seed}.png") for seed in range(4)]
    for seed, name in enumerate(names):
        picture(seed).save(name)
    film = clip([picture(seed) for seed in range(4)], [0, 0.5, 1, 1.5])
    twin = jobs.run([{"a": film}], prompt="{a}Why?", video=video)
    frames = [{"a": [photo(seed) for seed in range(4)]}]
    for result in [
        ask(jobs, [[user({"type": "video", "video": names}, text("Why?"))]], video=video),
        jobs.run(frames, prompt="{a}Why?", media={"a": "video"}, video=video),
    ]:
        assert result.trace(0).prompt == twin.trace(0).prompt
        assert result.first_logits(0).allclose(twin.first_logits(0), atol=1e-4)


def test_a_list_of_clips_stays_several():
    cells = [[movie(0), movie(1)], [saved(picture(0), "GIF"), saved(picture(1), "GIF")]]
    assert scan({"x": cells}, media={"x": "video"}).parts == cells


def test_a_bad_frame_is_named(jobs):
    rows = [{"a": [photo(0), photo(1)[:60]]}]
    assert "frame 2" in jobs.run(rows, prompt="{a}", media={"a": "video"}).column("error")[0]


@pytest.mark.parametrize("harm", ["delete", "replace"])
@pytest.mark.parametrize("moment", [(Ingestion, "add_split"), (Delivery, "read")])
def test_a_copy_serves_when_the_first_file_goes(jobs, tmp_path, monkeypatch, moment, harm):
    files = [tmp_path / "a.png", tmp_path / "b.png"]
    for file in files:
        file.write_bytes(photo(0))
    step = getattr(*moment)

    def then_harm(*arguments):
        result = step(*arguments)
        files[0].unlink(missing_ok=True)
        if harm == "replace":
            files[0].write_bytes(photo(1))
        return result

    monkeypatch.setattr(*moment, then_harm)
    result = jobs.run([{"image": str(file), "question": file.stem} for file in files])
    assert_matches(result, jobs.model, [chat_of(photo(0), file.stem) for file in files])
