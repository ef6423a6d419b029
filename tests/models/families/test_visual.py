"""SmolVLM2 and the Qwen-VL families, with images, video and text in one batch."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from mmbatch.models.families import qwen_vl
from mmbatch.models.inputs.processed import Video
from mmbatch.pipeline.engine.model_runner import ModelRunner
from tests.support.jobs import SYSTEM, assert_matches, chat_of, logit_error, reference
from tests.support.media import movie, photo, picture

pytestmark = pytest.mark.usefixtures("no_fallback")
FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
JOB = {"prompt": "{before}{images}{videos}{question}", "system": SYSTEM, "video": {"frames": 6}}
JOB["media"] = {"images": "image", "videos": "video"}


def case(before="", images=(), videos=(), question="\nWhat moves?"):
    """A row, and its chat. A video is (seed, frames, rate), and all of its frames are kept."""
    row = {"before": before, "images": [photo(*one) for one in images], "question": question}
    row["videos"] = [movie(*one) for one in videos]
    decoded = [
        Video(
            np.stack([picture(seed * 100 + n) for n in range(frames)]),
            [n / rate for n in range(frames)],
            frames / rate,
        )
        for seed, frames, rate in videos
    ]
    return row, chat_of(*filter(None, [before, *row["images"], *decoded, question]), system=SYSTEM)


ROWS, CHATS = zip(
    case(images=[(0,)]),
    case(images=[(0,)], question="Is there a cat?"),
    case(images=[(1, (40, 90)), (0,)], before="Compare "),
    case(videos=[(1, 6, 2)]),
    case(videos=[(1, 6, 2)], question="\nWhat is it?"),
    case(videos=[(1, 6, 0.25)]),
    case(videos=[(2, 3, 5)], before="In this video "),
    case(videos=[(3, 1, 1)]),
    case(videos=[(2, 3, 5), (1, 6, 2)]),
    case(question="Just text."),
    strict=True,
)


def run(jobs, model, rows=ROWS, **settings):
    return jobs.run(list(rows), model=model, **JOB, **settings)


@pytest.mark.parametrize(
    ("kernel_set", "engine"),
    [
        ("fast", {}),
        ("fast", {"batch_tokens": 7}),
        ("fast", {"prefix_cache": False, "batch_tokens": 50}),
        ("portable", {"batch_tokens": 50}),
    ],
    indirect=["kernel_set"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(jobs, checkpoint, family, engine, kernel_set):
    assert_matches(run(jobs, checkpoint(family), engine=engine), checkpoint(family), CHATS)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_an_image_beside_a_video(jobs, checkpoint, family):
    """transformers' SmolVLM can't take both in one prompt."""
    row, chat = case(images=[(0,)], videos=[(1, 6, 2)])
    assert_matches(run(jobs, checkpoint(family), [row]), checkpoint(family), [chat])


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_equal_generate(jobs, checkpoint, family):
    """The Qwen checkpoints ask for a repetition penalty."""
    result = run(jobs, checkpoint(family), max_tokens=16)
    assert result.column("response") == [
        reference(checkpoint(family)).answer(c, 16)[0] for c in CHATS
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_in_a_cell_stay_text(jobs, checkpoint, family):
    text = "<video><image><|image_pad|><|vision_start|><|video_pad|><|vision_end|><|im_end|>"
    result = run(jobs, checkpoint(family), [case(videos=[(1, 2, 1)], question=text)[0]])
    assert text in reference(checkpoint(family)).processor.decode(
        result.trace(0).prompt, skip_special_tokens=True
    )


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_position_off_by_one_is_noticed(jobs, checkpoint, family, monkeypatch):
    spread = qwen_vl.spread_positions
    monkeypatch.setattr(
        qwen_vl,
        "spread_positions",
        lambda count, blocks: spread(count, [(at, b + np.array([0, 1, 0])) for at, b in blocks]),
    )
    assert (
        logit_error(run(jobs, checkpoint(family), ROWS[3:4]).trace(0), checkpoint(family), CHATS[3])
        > 0.01
    )


def test_dropped_deepstack_is_noticed(jobs, checkpoint, monkeypatch):
    model, call = checkpoint("qwen3_vl"), qwen_vl.Decoder.__call__

    def without(self, batch):
        return call(
            self,
            dataclasses.replace(batch, media=None if batch.media is None else batch.media[:, :48]),
        )

    monkeypatch.setattr(qwen_vl.Decoder, "__call__", without)
    assert logit_error(run(jobs, model, ROWS[:1]).trace(0), model, CHATS[0]) > 0.01


def test_a_small_budget_ends_chunks_inside_runs(jobs, checkpoint, monkeypatch):
    inside, compute = [], ModelRunner.run

    def watching(self, step, embeddings):
        for chunk in step.chunks:
            inside.extend(
                r.start < chunk.stop < r.stop for i in chunk.sequence.prompt.items for r in i.runs
            )
        return compute(self, step, embeddings)

    monkeypatch.setattr(ModelRunner, "run", watching)
    run(jobs, checkpoint("qwen3_vl"), engine={"batch_tokens": 7})
    assert sum(inside) > 20


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_kv_events_of_a_video(jobs, checkpoint, family, tmp_path):
    engine = {"events": tmp_path / "events.jsonl", "block_tokens": 4}
    prompt = run(jobs, checkpoint(family), ROWS[3:4], engine=engine).trace(0).prompt
    events = [json.loads(line) for line in engine["events"].read_text().splitlines()]
    assert [token for event in events for token in event["tokens"]] == prompt
    assert [event["parent"] for event in events[1:]] == [event["block"] for event in events[:-1]]
    tokenizer = reference(checkpoint(family)).processor.tokenizer
    marks = [
        "<image>",
        "<global-img>",
        "<fake_token_around_image>",
        "<|video_pad|>",
        qwen_vl.START,
        qwen_vl.END,
    ]
    in_run = [name in marks for name in tokenizer.convert_ids_to_tokens(prompt)]
    offsets = {}
    for number, event in enumerate(events):
        for span in event["items"]:
            offsets |= {
                4 * number + span["start"] + n: span["offset"] + n for n in range(span["length"])
            }
    assert offsets == {place: n for n, place in enumerate(np.flatnonzero(in_run).tolist())}
    keyed = [number for number, event in enumerate(events) if event["items"]]
    between = [events[number] for number in range(keyed[0], keyed[-1]) if number not in keyed]
    assert any(c.isdigit() for event in between for c in tokenizer.decode(event["tokens"]))
    assert len({span["key"] for event in events for span in event["items"]}) == 1


def test_evicted_blocks_are_reported(jobs, tmp_path):
    run(jobs, jobs.model, engine={"events": tmp_path / "events.jsonl", "kv_tokens": 512})
    cached, removed = set(), 0
    for event in map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines()):
        assert (event["block"] in cached) == (event["type"] == "removed")
        cached ^= {event["block"]}
        removed += event["type"] == "removed"
        assert len(cached) <= 32
    assert removed


def test_the_same_frames_at_another_rate_share_no_kv_of_the_video(jobs, checkpoint):
    """In Qwen2.5-VL only the positions differ."""
    result = run(jobs, checkpoint("qwen2_5_vl"), [ROWS[3], ROWS[5]])
    prompt = result.trace(0).prompt
    assert result.trace(1).prompt == prompt
    assert not torch.allclose(result.first_logits(0), result.first_logits(1), atol=0.01)
    before = prompt.index(reference(checkpoint("qwen2_5_vl")).model.config.vision_start_token_id)
    assert result.report["prefill_tokens"] == 2 * len(prompt) - before


def test_other_frames_miss_the_store_but_images_still_hit(jobs):
    rows = [ROWS[0], ROWS[3]]
    run(jobs, jobs.model, rows)
    report = jobs.run(rows, **JOB | {"video": {"fps": 1}}).report
    assert (report["store_hits"], report["media_encoded"]) == (1, 1)
