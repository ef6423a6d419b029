"""The files that a server gets."""

import io
import wave

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.media import clip, melody, movie, photo, picture, saved, wav
from tests.support.mock_server import completion

FRAMES = [picture(number) for number in range(8)]
SECONDS = [number / 2 for number in range(8)]


@pytest.fixture
def sent(serve, ask):
    def files(row, server_keys=None, **keys):
        server = serve(lambda asked: completion("ok"))
        result = ask({"url": server.url, **(server_keys or {})}, [row], **keys)
        assert result.column("error") == [None]
        return server.asked[0].files

    return files


def distance(one, other):
    assert one.size == other.size
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def opened(file):
    return Image.open(io.BytesIO(file))


def frames_of(file):
    with av.open(io.BytesIO(file)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_plain_image_goes_as_it_is(sent, kind):
    file = saved(picture(0), kind)
    assert sent({"image": file}) == [file]


def test_other_images_go_as_they_are_shown(sent):
    exif = Image.Exif()
    exif[0x0112] = 6
    (file,) = sent({"image": saved(picture(0).rotate(90, expand=True), "JPEG", exif=exif)})
    assert not opened(file).getexif()
    assert distance(opened(file), picture(0)) < 5

    clear = picture(0).convert("RGBA")
    clear.putpixel((0, 0), (0, 0, 0, 0))
    (file,) = sent({"image": saved(clear)})
    assert opened(file).getpixel((0, 0)) == (255, 255, 255)

    pages = sent({"image": saved(picture(0), "TIFF", save_all=True, append_images=[picture(1)])})
    assert [distance(opened(page), picture(n)) for n, page in enumerate(pages)] == [0, 0]


def test_a_bad_image_fails_alone_and_is_not_sent(serve, ask):
    server = serve()
    result = ask(server, [{"image": photo(0)}, {"image": photo(1)[:200]}])
    assert result.rows[0]["error"] is None
    assert result.rows[1]["error"].startswith("decode, column 'image'")
    assert len(server.asked) == 1


def test_a_plain_clip_goes_as_it_is_unless_the_job_chooses_frames(sent):
    file = clip(FRAMES, SECONDS, "mp4", "h264")
    assert sent({"video": file}) == [file]
    first, second = frames_of(*sent({"video": file}, video={"frames": 2}))
    assert max(distance(first, FRAMES[2]), distance(second, FRAMES[6])) < 8


def test_a_turned_clip_goes_upright(sent):
    frames = frames_of(*sent({"video": clip(FRAMES, SECONDS, "mp4", "h264", rotation=90)}))
    assert len(frames) == 8
    assert distance(frames[0], FRAMES[0].rotate(90, expand=True)) < 8


def test_a_clip_goes_as_frames(sent):
    files = sent({"video": movie(0)}, {"video": "frames"}, video={"fps": 1})
    assert len(files) == 3
    assert distance(opened(files[1]), picture(2)) < 2


def test_a_recording_goes_in_the_chat(sent):
    assert sent({"audio": wav(melody(0)), "question": "What?"}) == [wav(melody(0))]


def test_a_speech_model_hears_all_of_a_long_recording(serve, ask):
    server = serve(lambda asked: (200, {"text": f" part {len(server.asked)}"}))
    server.models = ["openai/whisper-large-v3"]
    rows = [{"audio": wav(melody(0, 40))}]
    result = ask(server, rows, model="openai/whisper-large-v3", audio={"language": "de"})
    assert result.column("response") == ["part 1 part 2"]
    assert {(asked.path, asked.body["language"]) for asked in server.asked} == {
        ("/v1/audio/transcriptions", b"de")
    }
    lengths = [
        wave.Wave_read(io.BytesIO(asked.body["file"])).getnframes() for asked in server.asked
    ]
    assert sum(lengths) == 40 * 16_000
    assert max(lengths) <= 30 * 16_000


def test_a_server_s_timestamps_are_moved_to_the_recording_s_time(serve, ask):
    reply = {"text": " Hi", "language": "en", "segments": [{"start": 0.5, "end": 1, "text": " Hi"}]}
    server = serve(lambda asked: (200, reply))
    server.models = ["whisper"]
    rows = [{"audio": wav(np.r_[np.zeros(50 * 16_000), melody(0, 2)])}]
    keys = {"model": "whisper", "audio": {"timestamps": True, "prompt": "Hi"}}
    (_, row) = ask(server, rows, each="40s", **keys).rows
    assert row["response_segments"] == [{"start": 50.3, "end": 50.8, "text": "Hi"}]
    assert row["response_language"] == "en"
    body = server.asked[-1].body
    assert (body["prompt"], body["response_format"]) == (b"Hi", b"verbose_json")
    del reply["segments"]
    assert "gives no timestamps" in ask(server, rows, **keys).rows[0]["error"]


def test_a_stretch_of_a_plain_mp4_goes_without_the_rest(sent):
    frames = [picture(seed) for seed in range(8)]
    film = clip(frames, [number / 2 for number in range(8)], "mp4", "libx264")
    (file,) = sent({"video": {"bytes": film, "start": 1, "end": 2}})
    with av.open(io.BytesIO(file)) as container:
        assert container.duration == av.time_base
