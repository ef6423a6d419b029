"""What a conversation says beside OpenAI's own fields."""

import json

import pytest

from tests.jobs.scan.test_messages import ask, encoded, linked, text, user
from tests.support.media import movie, photo
from tests.support.scanning import scan

A, B = photo(0), photo(1)


def said(content):
    return json.dumps([{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("content", "images", "parts"),
    [
        ("<image>Why?", [A], [A, "Why?"]),
        ("Is <image> like\n<image>?", [A, B], ["Is ", A, " like\n", B, "?"]),
        ([{"type": "image"}, text("Why <image>?")], [B], [B, "Why <image>?"]),
        ([linked("image", A), text("<image>")], [B], [A, "<image>"]),
        ("Why <video>?", [], ["Why <video>?"]),
    ],
)
def test_tags_take_the_row_s_images(content, images, parts, caplog):
    found = scan({"messages": [said(content)], "images": [images]}, prompt=None)
    assert found.parts == [parts]
    assert not caplog.text


def test_tags_run_across_turns_and_modalities():
    turns = [("user", "<video>a"), ("assistant", "b"), ("user", "<image><video>")]
    chat = [{"role": role, "content": content} for role, content in turns]
    source = {"messages": [chat], "image": [A], "videos": [[movie(0), movie(1)]]}
    assert scan(source, prompt=None).parts == [[movie(0), "a", "b", A, movie(1)]]


def test_tags_and_images_must_be_as_many():
    source = {"messages": [said("<image>"), said("<image>"), said("<image><image>")]}
    errors = scan(source | {"images": [[A, B], None, [A]]}, prompt=None).errors
    assert ["'images' has" in error for error in errors] == [True] * 3


def test_unused_images_are_named_once(caplog):
    source = {"messages": [said("Why?")] * 3, "images": [[A]] * 3}
    assert scan(source, prompt=None).parts == [["Why?"]] * 3
    assert caplog.text.count("'images' goes unused") == 1


def test_a_tag_is_text_without_a_column_for_it():
    source = {"messages": [said("<image>?")], "images": [[A]]}
    assert scan(source, prompt=None, media={"images": "text"}).parts == [["<image>?"]]
    assert scan({"messages": source["messages"]}, prompt=None).parts == [["<image>?"]]


def test_a_tagged_row_is_answered_like_its_twin(jobs):
    tagged = jobs.run([{"messages": said("<image>Why?"), "images": [A]}], prompt=None)
    twin = ask(jobs, [[user(linked("image", A), text("Why?"))]])
    assert tagged.column("request_hash") == twin.column("request_hash")
    assert tagged.trace(0).prompt == twin.trace(0).prompt


def test_images_in_a_message():
    chat = json.dumps([{"role": "user", "content": "Why?", "images": [encoded(A)]}])
    assert scan({"messages": [chat]}, prompt=None).parts == [[A, "Why?"]]


def test_a_video_part_chooses_its_frames(jobs):
    clip = movie(0, frames=12)
    settings = [{"fps": 0.5}, {"fps": 2}, {"frames": 2}, {"fps": 2, "max_frames": 4}]
    part = linked("video", clip)
    parts = [part | {"fps": 0.5}, {**part, "video_url": part["video_url"] | {"fps": 2}}]
    parts += [part | {"nframes": 2}, part | settings[3]]
    own = ask(jobs, [[user(one, text("Why?"))] for one in parts], video={"frames": 5})
    assert (own.report["media_unique"], own.report["media_encoded"]) == (1, 4)
    for index, video in enumerate(settings):
        twin = jobs.run([{"a": clip}], prompt="{a}Why?", video=video)
        assert own.trace(index).prompt == twin.trace(0).prompt
        assert own.first_logits(index).allclose(twin.first_logits(0), atol=1e-4)


def test_other_keys_of_a_part_are_never_passed_over_in_silence(caplog):
    part = linked("video", movie(0))
    keys = [{"max_pixels": 9}, {"max_pixels": 9}, {"video_start": "x"}, {"fps": -1}, {"start": 0}]
    errors = scan({"messages": [said([part | one]) for one in keys]}, prompt=None).errors
    assert [error is None for error in errors] == [True, True, False, False, True]
    assert "the stretch's start is 'x'" in errors[2]
    assert "`fps`" in errors[3]
    assert caplog.text.count("'max_pixels' in the media parts") == 1
