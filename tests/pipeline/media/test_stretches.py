import io
import os
from fractions import Fraction

import av
import numpy as np
import pytest

from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import digest_of
from mmbatch.pipeline.media import content as contents
from mmbatch.pipeline.media.decode import decode
from mmbatch.pipeline.media.excerpts.search import Search, findings
from mmbatch.pipeline.media.pictures import video
from mmbatch.pipeline.media.sound import stretches
from mmbatch.pipeline.settings import (
    AudioSettings,
    Decoding,
    ImageSettings,
    Limits,
    Stretch,
    VideoSettings,
)
from tests.support.media import clip, melody, picture, wav
from tests.support.sound import RATE, encoded

FRAMES = [picture(seed) for seed in range(30)]


def decoded(modality, content, stretch=None, audio=None, **video_keys):
    settings = (ImageSettings(), VideoSettings(**video_keys), Limits())
    stretch = stretch and Stretch(*stretch)
    audio = AudioSettings(**audio or {})
    return decode(modality, content, Decoding(*settings, audio=audio, stretch=stretch))


def film(frames, rate=10):
    return clip(frames, [number / rate for number in range(len(frames))])


@pytest.mark.parametrize("keys", [{"frames": 4}, {"fps": 5}, {"frames": 64}])
def test_a_stretch_of_a_clip_equals_a_clip_of_those_frames(keys):
    cut = decoded("video", film(FRAMES), (1.2, 2.0), **keys)
    own = decoded("video", film(FRAMES[12:20]), **keys)
    assert np.array_equal(cut.frames, own.frames)
    assert cut.timestamps == pytest.approx(own.timestamps)
    assert cut.duration == pytest.approx(0.8)


def test_times_that_were_rounded_take_no_frame_of_the_next_scene_or_the_last():
    content = clip(FRAMES, [number / 3 for number in range(30)], container="avi")
    cut = decoded("video", content, (0.333, 0.667), frames=8)
    assert [frame.tobytes() for frame in cut.frames] == [FRAMES[1].tobytes()]


@pytest.mark.parametrize("modality", ["video", "audio"])
def test_a_stretch_ends_with_its_file_and_cannot_start_after_it(modality):
    content = film(FRAMES) if modality == "video" else wav(melody(0, 3))
    tail = decoded(modality, content, (2.0, 99.0))
    assert (tail.duration if modality == "video" else len(tail) / RATE) == pytest.approx(1)
    with pytest.raises(RowError, match=r"starts at 3 s, but the file ends at 3\.00 s"):
        decoded(modality, content, (3.0, None))


def test_a_stretch_of_a_recording_has_exactly_its_samples():
    samples = melody(1, 3)
    assert np.array_equal(decoded("audio", wav(samples), (0.5, 2.25)), samples[8000:36000])


@pytest.mark.parametrize(
    ("module", "name", "modality"),
    [(video, "index_clip", "video"), (stretches, "stream_audio", "audio")],
)
def test_a_file_is_gone_through_once_for_all_its_stretches(
    tmp_path, monkeypatch, module, name, modality
):
    calls = []
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(0) or original(*a, **k))
    file = tmp_path / "file"
    for passes, seconds in enumerate([3, 2], 1):
        file.write_bytes(
            film(FRAMES[: 10 * seconds]) if module is video else wav(melody(0, seconds))
        )
        for start in (1.0, 0.0, 0.5):
            decoded(modality, file, (start, start + 0.5))
        assert len(calls) == passes


def test_an_old_file_is_hashed_once_and_a_change_is_still_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SETTLED_SECONDS", -1)
    file = tmp_path / "file"
    file.write_bytes(b"one")
    contents.check_unchanged(file, digest_of(b"one"), Limits())
    with monkeypatch.context() as unreadable:
        unreadable.setattr(os, "read", None)
        contents.check_unchanged(file, digest_of(b"one"), Limits())
    file.write_bytes(b"other")
    with pytest.raises(RowError, match="changed"):
        contents.check_unchanged(file, digest_of(b"one"), Limits())


def with_late_sound():
    """Its picture starts at 0 s, and it has a second of sound at 2 s and at 5 s."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="matroska") as output:
        pictures = output.add_stream("ffv1", rate=1, width=64, height=48, pix_fmt="bgr0")
        sound = output.add_stream("pcm_f32le", rate=RATE, layout="mono")
        output.mux([*pictures.encode(av.VideoFrame.from_image(FRAMES[0])), *pictures.encode()])
        for start in (2, 5):
            packet = av.Packet(melody(start).tobytes())
            packet.stream, packet.time_base = sound, Fraction(1, RATE)
            packet.pts = packet.dts = start * RATE
            packet.duration = RATE
            output.mux(packet)
    return buffer.getvalue()


def test_gaps_in_a_track_keep_their_time_only_where_times_matter():
    content = with_late_sound()
    assert len(decoded("audio", content)) == 2 * RATE
    timed = decoded("audio", content, audio={"timestamps": True})
    silence = np.zeros(2 * RATE)
    assert np.array_equal(timed, np.concatenate([silence, melody(2), silence, melody(5)]))
    assert np.array_equal(decoded("audio", content, (5.0, None)), melody(5))


def test_a_track_is_chosen_by_its_number():
    content = encoded("matroska", "pcm_s16le", melody(0, 4), melody(1, 2), rate=RATE)
    assert len(decoded("audio", content)) == 4 * RATE
    assert np.array_equal(decoded("audio", content, audio={"track": 1}), melody(1, 2))
    with pytest.raises(
        RowError, match=r"audio\.track is deu, but the sound tracks are 0 \(und\), 1"
    ):
        decoded("audio", content, audio={"track": "deu"})


def test_cuts_are_found_at_their_frames_also_at_a_varying_rate():
    frames = [picture(seed) for seed in (1, 2, 3) for _ in range(12)]
    times = [number / 10 for number in range(18)] + [1.8 + number / 4 for number in range(18)]
    found = [
        one for some in findings(Search("scenes"), clip(frames, times), Limits()) for one in some
    ]
    assert np.ravel(found)[:5].tolist() == pytest.approx([0, 1.2, 1.2, 3.3, 3.3])
    assert len(found) == 3
