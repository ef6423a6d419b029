import pyarrow as pa
import pytest

import mmbatch
from mmbatch.jobs.run import dry_run
from mmbatch.jobs.run.verify import verify_job
from mmbatch.pipeline.media.decode import decode
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings
from tests.support.media import movie, photo


def decoding(image=None, video=None):
    frames = VideoSettings(max_pixels=video).with_own({"fps": 1}).with_defaults(2, 8)
    return Decoding(ImageSettings(max_pixels=image), frames, Limits())


@pytest.mark.parametrize(
    ("size", "expected"),
    [((64, 48), (32, 24)), ((48, 64), (24, 32)), ((20, 10), (20, 10)), ((4000, 1), (768, 1))],
)
def test_an_image_shrinks_and_never_grows(size, expected):
    assert decode("image", photo(0, size), decoding(image=768, video=1)).size == expected


def test_frames_have_their_own_limit():
    for content in (movie(0), pack_frames([photo(0), photo(1)])):
        assert decode("video", content, decoding(1, 768)).frames.shape[1:] == (24, 32, 3)
        assert decode("video", content, decoding(1)).frames.shape[1:] == (48, 64, 3)


@pytest.mark.parametrize(
    ("name", "modality"), [("smolvlm", "image"), ("qwen2_vl", "image"), ("qwen3_vl", "video")]
)
def test_it_lowers_the_tokens_and_verify_agrees(jobs, checkpoint, name, modality):
    rows = pa.table({"item": [photo(0) if modality == "image" else movie(0)]})
    job = {"model": checkpoint(name), "prompt": "{item}Why?"}
    whole = jobs.run(rows, **job)
    job[modality] = {"max_pixels": 800}
    small = jobs.run(rows, **job)
    assert small.rows[0]["prompt_tokens"] < whole.rows[0]["prompt_tokens"]
    assert small.rows[0]["request_hash"] != whole.rows[0]["request_hash"]
    assert small.report["store_hits"] == 0
    assert verify_job(mmbatch.Job(**jobs.settings(input=rows, **job)), 1).passed


def test_a_plan_names_a_costly_item_even_if_its_row_would_fail(jobs, checkpoint):
    rows = pa.table({"item": [photo(0, (800, 800))]})
    size = {"shortest_edge": 256, "longest_edge": 10**6}
    job = jobs.settings(input=rows, model=checkpoint("qwen2_vl"), prompt="{item}")
    job["processor"] = {"size": size}
    (advice,) = dry_run.plan_job(mmbatch.Job(**job))["advice"]
    assert "2,502 tokens" in advice
    assert dry_run.plan_job(mmbatch.Job(**job, image={"max_pixels": 10_000}))["advice"] == []
