"""Seeded property tests: whatever is done to valid input, the result is an answer or an error."""

import json
import random
from contextlib import suppress

import pytest

import mmbatch
from mmbatch.jobs.run.preflight import check_job
from mmbatch.jobs.spec.load import load_job
from tests.support.jobs import read_output
from tests.support.media import clip, compressed, melody, movie, photo, picture, saved, wav

SPLICES = [b"\0", b"\xff", b'"', b"\n", b",", b"{", b"}", b"[", b": ", b"-", b"\\", b"9" * 25, b"*"]
VALUES = [None, "", "x", "\0", 0, -1, 1.5, 10**30, True, [], [None], [[1]], {}, {"a": {}}, ["a", 1]]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.randrange(min(len(content), rng.choice([64, 10**9])) + 1)
        length = rng.choice([0, 1, 1, 8, 10**9])
        content[at : at + length] = rng.choice([b"", rng.randbytes(1), *SPLICES])
    return bytes(content)


def with_another_value(data, rng):
    if not isinstance(data, dict | list) or not data or rng.random() < 0.1:
        return rng.choice(VALUES)
    data, key = data.copy(), rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
    data[key] = with_another_value(data[key], rng)
    return data


def assert_settled(rows):
    for row in rows:
        assert (row["response"] is None) == bool(row["error"])
        assert "Traceback" not in (row["error"] or "")


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
def test_media(jobs, checkpoint, modality):
    frames, sound = [picture(n) for n in range(4)], melody(0, 0.5)
    valid = {
        "image": [
            saved(frames[0], kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "AVIF")
        ],
        "video": [movie(0), *(clip(frames, range(4), c, "mpeg4") for c in ("mp4", "matroska"))],
        "audio": [wav(sound), compressed(sound, "mp3", "mp3"), compressed(sound, "ipod", "aac")],
    }[modality]
    rng, model = random.Random(0), checkpoint("whisper" if modality == "audio" else "smolvlm")
    rows = [{"a": mutated(rng.choice(valid), rng)} for _ in range(120)] + [{"a": valid[0]}]
    limits = {"pixels": 10**6, "seconds": 60, "decode_seconds": 20}
    settings = {"media": {"a": modality}, "limits": limits, "max_tokens": 1, "allow_failed": 1}
    result = jobs.run(rows, prompt="{a}", model=model, **settings)
    assert_settled(result.rows)
    assert (len(result.rows), result.rows[-1]["error"]) == (len(rows), None)
    assert 0 < result.report["rows_failed"] < 120


@pytest.mark.parametrize("form", ["csv", "jsonl", "batch.jsonl"])
def test_rows(jobs, tmp_path, form):
    (tmp_path / "a.png").write_bytes(photo(0))
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "a"}]
    body = {"messages": [{"role": "user", "content": parts}], "top_p": 0.5, "stop": ["a"]}
    batch = {"custom_id": "1", "body": body | {"response_format": {"type": "text"}}}
    row = batch if "batch" in form else {"image": "a.png", "question": "Why?", "more": {"a": [1]}}
    valid = b'a.png,"Why, then?"' if form == "csv" else json.dumps(row).encode()
    for seed in range(4):
        rng = random.Random(seed)
        lines = [mutated(valid, rng) for _ in range(60)]
        if form != "csv":
            lines += [json.dumps(with_another_value(row, rng)).encode() for _ in range(120)]
        header = b"image,question\n" if form == "csv" else b""
        (tmp_path / f"a.{form}").write_bytes(header + b"\n".join([valid, *lines]))
        settings = {"prompt": None} if "batch" in form else {"media": {"image": "image"}}
        settings |= {"max_tokens": 1, "allow_failed": 1, "confine_media": True}
        result = jobs.run(tmp_path / f"a.{form}", **settings)
        assert_settled(result.rows)
        assert result.rows[0]["error"] is None
        assert result.report["rows"] == len(result.rows)


def test_job_files(jobs, tmp_path):
    (tmp_path / "a.csv").write_text("question\nWhy?\n")
    schema = {"properties": {"a": {"type": "array", "items": {"enum": ["x"]}, "maxItems": 1}}}
    job = {
        "prompt": "{question}",
        "keep": ["question"],
        "media": {"question": "text"},
        "limits": {"bytes": "20GB"},
        "csv": {"delimiter": ",", "encoding": "utf-8"},
        "engine": {"block_tokens": 4},
        "video": {"fps": 1},
    }
    tasks = {"a": {"prompt": "a", "choices": ["yes", "no"]}, "b": {"prompt": "b", "schema": schema}}
    # The places stay as they are, so that no mutation reaches a hub or another folder.
    fixed = jobs.settings(input=tmp_path / "a.csv", overwrite=True)
    del fixed["prompt"]
    rng, accepted = random.Random(0), []
    for _ in range(1500):
        keys = rng.choice([job, {"tasks": tasks, "label": "question"}])
        text = json.dumps(with_another_value(keys, rng)).encode()
        plain = json.dumps(keys, indent=1).encode()
        (tmp_path / "job.yaml").write_bytes(rng.choice([text, mutated(plain, rng)]))
        with suppress(mmbatch.JobError):
            accepted.append(check_job(load_job(tmp_path / "job.yaml", fixed), None).job)
    assert 50 < len(accepted) < 1000
    for loaded in accepted[:15]:
        mmbatch.run(loaded)
        assert len(read_output(fixed["output"])) == 1
