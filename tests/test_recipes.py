"""Each recipe's job file and export, as its page gives them, on a tiny model."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mmbatch
from mmbatch.pipeline.stages import loading
from tests.support.documents import numbered_pdf
from tests.support.media import clip, melody, photo, picture, wav

ROOT = Path(__file__).parent.parent
RECIPES = ROOT / "configs" / "recipes"
PAGE = (ROOT / "docs" / "recipes.md").read_text()


@pytest.fixture
def cook(tmp_path, monkeypatch, command, checkpoint):
    """Returns the output's rows."""
    monkeypatch.chdir(tmp_path)

    def run(name, files, model="smolvlm", more_flags=()):
        for path, content in files.items():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).write_bytes(content)
        job = shutil.copy(RECIPES / f"{name}.yaml", ".")
        flags = ["--model", checkpoint(model), "--scheduler", "inline", "--max-tokens", 8]
        code, printed = command("run", job, *flags, *more_flags)
        assert code == 0, printed
        (export,) = re.findall(r"mmbatch (export .*)", Path(job).read_text())
        assert f"mmbatch run {name}.yaml\nmmbatch {export}\n" in PAGE
        code, printed = command(*shlex.split(export))
        assert code == 0, printed
        return mmbatch.read(export.split()[1]).to_pylist()

    return run


def text_of(path):
    return Path(path).read_bytes().decode()


def test_pdfs_to_text(cook):
    rows = cook("pdfs", {"pdfs/a.pdf": numbered_pdf(2), "pdfs/b.pdf": numbered_pdf(1, "b")})
    assert text_of("texts/a.txt") == f"{rows[0]['response']}\n\n{rows[1]['response']}"
    assert text_of("texts/b.txt") == rows[2]["response"]


def test_captions_as_sidecars(cook):
    rows = cook("sidecars", {"photos/a.png": photo(0), "photos/b.png": photo(1)})
    assert [text_of(f"photos/{name}.txt") for name in "ab"] == [row["response"] for row in rows]


def test_a_film_scene_by_scene(cook):
    frames = [picture(seed) for seed in (1, 2) for _ in range(10)]
    cook("scenes", {"films/a.mov": clip(frames, [number / 10 for number in range(20)])})
    with open("scenes.csv", newline="") as file:
        times = [(row["path"], row["start"], row["end"]) for row in csv.DictReader(file)]
    assert times == [("a.mov", "0.0", "1.0"), ("a.mov", "1.0", "2.0")]


def test_recordings_to_subtitles(cook):
    (row,) = cook("subtitles", {"recordings/a.wav": wav(melody(3, 2))}, "timed_whisper")
    cues = re.findall(r"^00:00:0(\d),(\d+) --> ", text_of("recordings/a.srt"), re.MULTILINE)
    starts = [segment["start"] for segment in row["response_segments"]]
    assert [float(".".join(cue)) for cue in cues] == starts != []


def test_an_openai_batch_file(cook):
    line = {"custom_id": "x", "body": {"messages": [{"role": "user", "content": "Hi"}]}}
    (row,) = cook("batch", {"requests.jsonl": json.dumps(line).encode()})
    result = json.loads(text_of("results.jsonl"))
    assert result["custom_id"] == "x"
    assert result["response"]["body"]["choices"][0]["message"]["content"] == row["response"]


def test_a_data_frame(smolvlm, monkeypatch):
    monkeypatch.setattr(loading, "_kept", {})
    frame = pd.DataFrame({"image": [picture(0), picture(1)]}, index=["b", "a"])
    frame = mmbatch.map(frame, RECIPES / "frame.yaml", model=smolvlm)
    assert list(frame.index) == ["b", "a"] and set(frame["response"]) <= {"yes", "no"}


def test_filter_then_caption(cook):
    flags = ["--set", "tasks.caption.max_tokens=4", "--set", "tasks.caption.when.person=[yes, no]"]
    (row,) = cook("filter", {"photos/a.png": photo(0)}, more_flags=flags)
    assert text_of("photos/a.txt") == row["caption"]


def test_transcribe_then_summarise(cook, checkpoint):
    flags = ["--set", f"tasks.summary.model={checkpoint('llama')}"]
    (row,) = cook("summaries", {"recordings/a.wav": wav(melody(0))}, "whisper", flags)
    assert row["summary_output_tokens"] > 0
    assert "transcript" in text_of("summaries.csv").splitlines()[0]


def test_search_a_folder(tmp_path, monkeypatch, command, checkpoint):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RECIPES / "search.yaml", ".")
    Path("photos").mkdir()
    Path("photos/a.png").write_bytes(photo(0))
    encode, search, duplicates = re.findall(r"^mmbatch (.*vectors/.*)", PAGE, re.MULTILINE)
    flags = ["--model", checkpoint("siglip"), "--scheduler", "inline"]
    assert command(*shlex.split(encode), *flags)[0] == 0
    assert "a.png" in command(*shlex.split(search))[1]
    assert "1 to keep" in command(*shlex.split(duplicates))[1]
