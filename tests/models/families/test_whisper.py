import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from mmbatch import JobError
from mmbatch.models.families.whisper.family import Whisper, _features
from mmbatch.models.families.whisper.windows import speech_windows
from tests.support.jobs import TOLERANCE, chat_of, reference
from tests.support.media import clip, melody, picture, wav

pytestmark = pytest.mark.usefixtures("no_fallback")
SOUNDS = [melody(seed, 0.4 * seed) for seed in range(1, 7)]


@pytest.fixture
def run(jobs, checkpoint):
    def run(sounds, **settings):
        rows = [{"audio": one if isinstance(one, bytes) else wav(one)} for one in sounds]
        return jobs.run(rows, **{"model": checkpoint("whisper"), "prompt": "{audio}", **settings})

    return run


@pytest.mark.parametrize("audio", [{}, {"language": "german", "task": "translate"}])
@pytest.mark.parametrize(
    ("kernel_set", "max_sequences"),
    [("fast", 1), ("fast", 4), ("portable", 4)],
    indirect=["kernel_set"],
)
def test_logits(run, checkpoint, audio, max_sequences, kernel_set):
    plain = reference(checkpoint("whisper"))
    result = run(SOUNDS, audio=audio, engine={"max_sequences": max_sequences})
    for index, samples in enumerate(SOUNDS):
        features = plain.processor(samples, sampling_rate=16_000, return_tensors="pt")
        expected = plain.model.generate(
            **features,
            **{"task": "transcribe", **audio},
            max_new_tokens=5,
            output_scores=True,
            return_dict_in_generate=True,
        )
        assert result.trace(index).output == expected.sequences[0, 4:].tolist()
        logits = torch.stack(result.trace(index).logits)
        assert torch.allclose(logits, torch.cat(expected.scores), atol=TOLERANCE, rtol=0)
    assert not torch.allclose(result.first_logits(0), result.first_logits(1), atol=0.01)


@pytest.mark.parametrize("count", [1, 159, 8_001, 478_799, 479_900, 480_000])
def test_features_equal_those_of_a_padded_window(count):
    extractor = WhisperFeatureExtractor()
    samples = np.random.default_rng(count).uniform(-1, 1, count).astype(np.float32)
    expected = extractor(samples, sampling_rate=16_000)["input_features"][0]
    np.testing.assert_allclose(_features(extractor, samples), expected, atol=1e-6, rtol=0)


def test_windows_that_end_at_different_steps(run, checkpoint, monkeypatch):
    free = run(SOUNDS, max_tokens=12, temperature=3.0)
    outputs = [free.trace(index).output for index in range(len(SOUNDS))]
    ends = frozenset({outputs[0][0], outputs[1][3]})
    monkeypatch.setattr(Whisper, "end_tokens", ends)
    result = run(SOUNDS, max_tokens=12, temperature=3.0)
    lengths = [next((n + 1 for n, token in enumerate(one) if token in ends), 12) for one in outputs]
    assert len(set(lengths)) > 1
    for index, length in enumerate(lengths):
        assert torch.allclose(
            torch.stack(result.trace(index).logits),
            torch.stack(free.trace(index).logits[:length]),
            atol=TOLERANCE,
        )


def test_a_long_recording_is_answered_whole(run, checkpoint):
    long = melody(1, 20)
    windows = speech_windows(long, 48_000)
    assert np.array_equal(np.concatenate(windows), long)
    assert max(map(len, windows)) <= 48_000
    row = run([SOUNDS[0], long], engine={"max_sequences": 3}).rows[1]
    assert (row["response"], row["prompt_tokens"]) == reference(checkpoint("whisper")).answer(
        chat_of(long), 5
    )
    assert row["output_tokens"] == 5 * len(windows)


def test_windows_are_cut_in_pauses():
    samples = np.random.default_rng(0).normal(0, 0.1, 16_000 * 40).astype(np.float32)
    samples[16_000 * 23 : 16_000 * 24] *= 0.01
    assert 23 < len(speech_windows(samples, 16_000 * 30)[0]) / 16_000 < 24


def test_silence_gives_no_words(run):
    result = run(
        [np.zeros(16_000 * 7), np.full(100, 0.1), np.concatenate([np.zeros(16_000 * 4), SOUNDS[0]])]
    )
    assert result.column("response")[:2] == ["", ""]
    assert result.column("finish_reason") == ["stop", "stop", "length"]


def test_another_language_reuses_the_stored_encoding(run, monkeypatch):
    run(SOUNDS, audio={"language": "en"})
    monkeypatch.setattr(Whisper, "load_encoder", lambda *arguments: pytest.fail("it was loaded"))
    assert run(SOUNDS, audio={"language": "fr"}).report["store_hits"] == len(SOUNDS)


def test_a_video_is_heard(run):
    with_sound, mute = (
        clip([picture(0)] * 2, [0, 0.5], audio=audio) for audio in (SOUNDS[1], None)
    )
    assert run([with_sound, mute]).column("error") == [
        None,
        "decode, column 'audio': the file has no sound track",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{audio}Transcribe."}, "no text"),
        ({"audio": {"language": "germn"}}, "Did you mean 'german'"),
    ],
)
def test_refusals(run, settings, message):
    with pytest.raises(JobError, match=message):
        run(SOUNDS, **settings)


def test_noise_gives_no_words_on_real_weights(run):
    hiss = np.random.default_rng(0).normal(0, 0.003, 16_000 * 8)
    hum = 0.01 * np.sin(np.arange(16_000 * 3) / 50)
    result = run([hiss, hum], model="openai/whisper-tiny", audio={"language": "en"})
    assert result.column("response") == ["", ""]


def test_the_models_doubt_alone_drops_nothing(run, monkeypatch):
    monkeypatch.setattr("mmbatch.pipeline.engine.transcriber.NO_SPEECH", 0.0)
    hiss = np.random.default_rng(0).normal(0, 0.003, 16_000)
    assert run([hiss, SOUNDS[2]]).column("output_tokens") == [0, 5]
