from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

import mmbatch
from mmbatch.jobs.run.verify import verify_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.families.whisper.windows import stream_speech_windows
from mmbatch.pipeline.answers.guides import LoopGuide
from mmbatch.pipeline.engine.timestamps import Segment, Timestamps
from tests.support.jobs import reference
from tests.support.media import melody, wav
from tests.support.sound import RATE, encoded

END, FIRST = 10, 14  # the end token, and the first timestamp
GENERATION = SimpleNamespace(
    eos_token_id=END, no_timestamps_token_id=FIRST - 1, max_initial_timestamp_index=5
)


@pytest.fixture
def transcribe(jobs, checkpoint):
    def run(*recordings, each=None, output=None, **audio):
        rows = [{"audio": one if isinstance(one, bytes) else wav(one)} for one in recordings]
        keys = {"each": each, "audio": audio, "max_tokens": 12} | (
            {"output": output} if output else {}
        )
        return jobs.run(rows, model=checkpoint("timed_whisper"), prompt="{audio}", **keys)

    return run


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def test_the_rules_are_those_of_transformers():
    theirs = WhisperTimeStampLogitsProcessor(GENERATION, begin_index=1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        output = []
        while len(output) < 12 and END not in output:
            logits = 3 * torch.randn(1, FIRST + 40, generator=generator)
            logits[:, END + 1 : FIRST] = -torch.inf  # a model's own list suppresses these
            expected = theirs(torch.tensor([[0, *output]]), logits.clone())
            assert torch.equal(Timestamps(GENERATION).constrain(logits, [output], [0.0]), expected)
            output.append(int(expected.argmax()))


def test_a_segment_that_is_opened_before_the_window_s_end_must_get_its_words():
    output = [FIRST, 1, FIRST + 30, FIRST + 30]
    logits = Timestamps(GENERATION).constrain(torch.zeros(2, FIRST + 40), [output] * 2, [1.0, 9.0])
    assert logits[:, END].tolist() == [0, -torch.inf]


def test_segments_lose_no_text_and_stay_in_their_window():
    segments = Timestamps(GENERATION).segments
    closed = [FIRST + 5, 1, 2, FIRST + 25, FIRST + 50, 3, FIRST + 75, END]
    assert segments(closed, 60, 62) == [Segment(60.1, 60.5, [1, 2]), Segment(61, 61.5, [3])]
    assert segments(closed[:6], 60, 62)[1] == Segment(61, 62, [3])
    assert segments(closed, 60, 60.75) == [Segment(60.1, 60.5, [1, 2, 3])]


@pytest.mark.parametrize("level", [0, 0.003])
def test_long_silences_are_in_no_window(level):
    sound = melody(0, 5)
    pieces = [noise(100, level), sound, noise(1, level), sound, noise(7, level), sound]
    windows = stream_speech_windows(np.concatenate(pieces), 30 * RATE, for_timestamps=True)
    times = np.ravel([window.times for window in windows])
    assert times.tolist() == pytest.approx([100, 111, 118, 123], abs=0.3)


def test_sound_that_is_quiet_but_not_steady_is_kept():
    syllables = np.sin(np.arange(5 * RATE) / RATE * 2 * np.pi) ** 2
    samples = np.concatenate([melody(0, 5), melody(1, 5) * syllables / 100 + noise(5, 1e-4)])
    (window,) = stream_speech_windows(samples, 30 * RATE, for_timestamps=True)
    assert window.times == (0, 10)


def test_the_first_logits_match_transformers_with_a_glossary(jobs, transcribe, checkpoint):
    samples = melody(0, 2.5)
    result = transcribe(samples, timestamps=True, language="de", prompt="a cat <|en|>")
    plain = reference(checkpoint("timed_whisper"))
    trace = result.trace(0)
    assert plain.processor.tokenizer.decode(trace.prompt).startswith("<|startofprev|> a cat <|en|>")
    assert plain.processor.tokenizer.convert_tokens_to_ids("<|en|>") not in trace.prompt
    tokens = torch.tensor([trace.prompt + trace.output[:-1]])
    with torch.inference_mode():
        logits = plain.model(**plain._inputs(samples), decoder_input_ids=tokens).logits
    ours = torch.stack(trace.logits)
    errors = (ours - logits[0, len(trace.prompt) - 1 :])[ours.isfinite()]
    assert errors.abs().max() < 1e-4
    assert result.column("response_language") == ["de"]


def test_verify_passes_with_a_glossary(jobs, checkpoint, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(melody(0, 2)))
    keys = {"model": checkpoint("timed_whisper"), "prompt": "{audio}"}
    audio = {"prompt": "a cat", "timestamps": True, "language": "en"}
    job = load_job(jobs.settings(input=str(tmp_path / "a.wav"), audio=audio, **keys), {})
    assert "1/1 prompt lengths" in verify_job(job, 1).lines[-1]


def test_times_are_the_recording_s_own(transcribe, tmp_path):
    sound = melody(3, 2)
    silence = np.zeros(60 * RATE, np.float32)
    early, late = [np.concatenate([silence[: one * RATE], sound, silence]) for one in (10, 50)]
    result = transcribe(early, late, silence, timestamps=True, output=tmp_path / "out")
    first, second, third = result.column("response_segments")
    assert first and third == [] and result.report["encoder_units"] == 2
    assert all(9.7 <= one["start"] < one["end"] <= 12.3 for one in first)
    assert [one["start"] for one in second] == pytest.approx([one["start"] + 40 for one in first])
    assert result.column("response_language")[0] in ("en", "de", "fr")
    stretches = transcribe(late, each="40s", timestamps=True)
    assert stretches.column("response_segments") == [[], second, []]
    moved = transcribe(silence, late, early, timestamps=True, output=tmp_path / "out")
    assert moved.report["rows_reused"] == 3
    assert moved.column("response_segments") == [third, second, first]


def test_a_recording_that_is_stored_by_window_keeps_its_times(transcribe):
    samples = np.concatenate([np.r_[np.zeros(4 * RATE), melody(n, 1)] for n in range(20)])
    (segments,) = transcribe(samples, timestamps=True).column("response_segments")
    assert all(one["start"] % 5 >= 3.7 or one["start"] % 5 <= 0.3 for one in segments)
    assert segments[-1]["end"] > 90


def test_the_store_tells_tracks_and_timestamps_apart(transcribe):
    content = encoded("matroska", "pcm_s16le", melody(0, 3), melody(1, 2), rate=RATE)
    runs = [transcribe(content, **keys) for keys in ({}, {"track": 1}, {"timestamps": True})]
    assert [run.report["media_encoded"] for run in runs] == [1, 1, 1]
    assert "response_segments" not in runs[0].rows[0]
    assert runs[1].column("response") == transcribe(melody(1, 2)).column("response")


def test_a_loop_is_found_between_rising_timestamps():
    guide = LoopGuide(lambda tokens: len(tokens) > 6 and set(tokens) == {1, 2}, None, FIRST)
    sequence = SimpleNamespace(output=[], finish_reason=None)
    for step in range(20):
        for token in (FIRST + step, 1, 2, FIRST + step + 1):
            sequence.output.append(token)
            guide.follow(sequence)
    assert sequence.finish_reason == "repetition"


@pytest.mark.parametrize(
    ("model", "keys", "cause"),
    [
        ("timed_whisper", {"audio": {"prompt": "word " * 100}}, "this model takes 31"),
        ("timed_whisper", {"audio": {"timestamps": True}, "stop": "."}, "not its segments"),
        ("timed_whisper", {"audio": {"track": -1}}, "number, from 0"),
        ("whisper", {"audio": {"timestamps": True}}, "has no timestamps"),
    ],
)
def test_settings_that_cannot_work_are_refused(jobs, checkpoint, model, keys, cause):
    with pytest.raises(mmbatch.JobError, match=cause):
        jobs.run([{"audio": wav(melody(0))}], model=checkpoint(model), prompt="{audio}", **keys)
