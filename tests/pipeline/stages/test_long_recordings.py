"""A long recording passes the stages in pieces, in one language."""

import logging
import os
import pickle
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.errors import RowError
from mmbatch.models.families.whisper.language import language_votes, settled_language
from mmbatch.models.inputs import spool
from mmbatch.models.inputs.layout import ItemLayout
from mmbatch.models.nn.whisper.decoder import SpeechDecoder
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings
from mmbatch.pipeline.stages import encode
from mmbatch.pipeline.store.store import Store
from tests.support.jobs import chat_of, read_output, reference
from tests.support.media import melody, wav
from tests.support.sound import RATE, encoded

LONG = melody(1, 50)  # about 20 of the tiny model's windows
SHORT = melody(2, 1)
DECODING = Decoding(ImageSettings(), VideoSettings(), Limits())


@pytest.fixture
def run(jobs, checkpoint):
    def run(*sounds, **settings):
        rows = [{"audio": wav(samples)} for samples in sounds]
        return jobs.run(rows, model=checkpoint("whisper"), prompt="{audio}", **settings)

    return run


def test_spooled_and_stored_by_window_it_equals_transformers(run, checkpoint, monkeypatch):
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 100_000)
    expected = reference(checkpoint("whisper")).answer(chat_of(LONG), 5)
    for hits in (0, 2):
        result = run(LONG, SHORT, store_size=10**9, engine={"max_sequences": 3 + hits})
        assert (result.rows[0]["response"], result.rows[0]["prompt_tokens"]) == expected
        assert result.report["store_hits"] == hits


def test_one_language_whatever_the_batch(run, monkeypatch):
    opening_logits, begin = SpeechDecoder.opening_logits, SpeechDecoder.begin
    guessed = set()
    given = set()

    def fickle(self, windows):
        logits = opening_logits(self, windows)
        logits[:, self._languages] += 9 * torch.sin(1000 * windows[:, 0, :3])
        guessed.update(logits[:, self._languages].argmax(-1).tolist())
        return logits

    def watched(self, windows, start_tokens, glossary):
        given.update(tokens[1] - self._languages[0] for tokens in start_tokens)
        return begin(self, windows, start_tokens, glossary)

    monkeypatch.setattr(SpeechDecoder, "opening_logits", fickle)
    monkeypatch.setattr(SpeechDecoder, "begin", watched)
    answers = {run(LONG, engine={"max_sequences": size}).rows[0]["response"] for size in (1, 16)}
    assert len(guessed) > 1
    assert given <= guessed
    assert (len(given), len(answers)) == (1, 1)


def test_one_sure_window_outweighs_an_hour_of_guesses(checkpoint):
    generation = reference(checkpoint("whisper")).model.generation_config
    english, german, french = generation.lang_to_id.values()
    no_speech = generation.no_timestamps_token_id - 1

    def votes(count, chances):
        logits = torch.full((count, no_speech + 2), -30.0)
        logits[:, list(chances)] = torch.tensor(list(chances.values())).log()
        return language_votes(logits, generation)

    unsure = votes(60, {english: 0.5, german: 0.25, french: 0.25})
    music = votes(60, {english: 0.4, no_speech: 0.6})
    speech = votes(1, {german: 0.95, english: 0.05})
    assert settled_language([unsure, music, speech], generation) == german


def test_a_window_that_vanishes_is_encoded_again(run, monkeypatch):
    expected = run(LONG, SHORT).column("response")
    window = Store.window
    lost = []

    def losing(self, key, number):
        if number == 17 and not lost:
            lost.append(number)
            self.clear()
        return window(self, key, number)

    monkeypatch.setattr(Store, "window", losing)
    result = run(LONG, SHORT)
    assert (result.column("response"), lost) == (expected, [17])


def test_a_full_store_keeps_the_windows_until_they_are_heard(run, jobs, monkeypatch):
    monkeypatch.setattr("mmbatch.pipeline.stages.generate.SLICE_SECONDS", 0)
    result = run(LONG, store_size=0, engine={"max_sequences": 2})
    assert (result.column("error"), result.report["media_encoded"]) == ([None], 1)
    with closing(Store(jobs.folder / "store", 0)) as store:
        assert store.usage() == (0, 0)


def test_windows_are_used_and_evicted_with_their_recording(tmp_path):
    long, other, new = (bytes([letter]) * 32 for letter in b"bac")
    entry = (ItemLayout((), ()), bytes(1000))
    with closing(Store(tmp_path, 4500)) as store:
        store.put_windows(long, 0, [b"0" * 1000, b"1" * 1000])
        store.put({long: entry, other: entry})
        assert (store.usage().entries, store.drop_damaged()) == (2, 0)
        store.release(store.look_up([long])[0])
        store.put({new: entry})
        assert (store.window(long, 1), store.tensors(other)) == (b"1" * 1000, None)
        store.put({other: entry})
        assert store.usage().entries == 2
        assert store.usage().size < 2200


def test_its_embedding_is_that_of_a_single_entry(jobs, checkpoint, monkeypatch):
    (jobs.folder / "sounds").mkdir()
    (jobs.folder / "sounds" / "long.wav").write_bytes(wav(LONG))
    vectors = []
    for most in (8, 100):
        monkeypatch.setattr(encode, "MOST_WINDOWS_IN_ENTRY", most)
        settings = jobs.settings(input=str(jobs.folder / "sounds"), model=checkpoint("whisper"))
        settings |= {"prompt": "{audio}", "store": jobs.folder / f"store-{most}"}
        run_job(load_job(settings, {}), Mode.EMBED)
        vectors.append(read_output(settings["output"])[0]["embedding"])
    assert np.allclose(*vectors, atol=1e-6)


def test_a_spool_travels_whole_or_as_its_file(monkeypatch):
    monkeypatch.setattr(spool, "MOST_BYTES_IN_MEMORY", 1000)
    spooled = spool.gathered(np.array_split(SHORT, 50))
    assert np.array_equal(pickle.loads(pickle.dumps(spooled)), SHORT)
    spooled.stays_on_host = True
    message = pickle.dumps(spooled)
    received = pickle.loads(message)
    del spooled
    assert len(message) < 1000
    assert np.array_equal(received[100:9000], SHORT[100:9000])


def test_no_room_for_a_spool_fails_only_its_file(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(spool, "MOST_BYTES_IN_MEMORY", 1000)
        patch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
        with pytest.raises(RowError, match="TMPDIR"):
            DECODER.decode("audio", wav(LONG), DECODING)
    assert np.array_equal(DECODER.decode("audio", wav(SHORT), DECODING), SHORT)


def test_a_warning_of_the_decoder_names_its_file(tmp_path, caplog):
    content = encoded("mp3", "libmp3lame", LONG[: 5 * RATE])
    path = tmp_path / "scratched.mp3"
    path.write_bytes(content[:9000] + bytes(400) + content[9400:])
    with caplog.at_level(logging.WARNING):
        DECODER.decode("audio", path, DECODING)
    assert f"{path}: the file is damaged" in caplog.text


def test_a_recording_too_long_for_the_context_is_not_processed(jobs, checkpoint):
    rows = [{"audio": wav(np.zeros(RATE * 1200))}]
    result = jobs.run(rows, model=checkpoint("phi4"), prompt="{audio}Say it.")
    assert result.column("error")[0].startswith("decode, column 'audio': it lasts 1200 s")


UNDER_A_CAP = """
import resource, sys, psutil, mmbatch
from mmbatch.pipeline.media.isolated import DECODER

folder, model = sys.argv[1:]
for name in ("short", "long"):
    settings = {"input": f"{folder}/{name}", "output": f"{folder}/{name}-out", "model": model}
    settings |= {"store": f"{folder}/store", "scheduler": "inline", "device": "cpu"}
    report = mmbatch.run(settings, prompt="{audio}", max_tokens=1, progress=False)
    assert report["rows_failed"] == 0
    for process in (psutil.Process(), psutil.Process(DECODER.start().pid)):
        cap = process.memory_info().data + (60 << 20)
        process.rlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
"""


def test_half_an_hour_needs_no_more_memory_than_minutes(tmp_path, checkpoint):
    """Its samples are 115 MB, and its features 58 MB."""
    for name, count in (("short", 4), ("long", 36)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "talk.wav").write_bytes(wav(LONG) * count)
    command = [sys.executable, "-c", UNDER_A_CAP, tmp_path, checkpoint("whisper")]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
