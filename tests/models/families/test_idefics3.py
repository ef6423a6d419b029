import pytest

from mmbatch import JobError
from tests.support.jobs import SYSTEM, assert_matches, chat_of, reference
from tests.support.media import movie, photo

pytestmark = pytest.mark.usefixtures("no_fallback")
IMAGES = [[photo(0)], [photo(1, (40, 90)), photo(0)], []]
ROWS = [{"image": images, "question": "Convert this page."} for images in IMAGES]
CHATS = [chat_of(*images, "Convert this page.", system=SYSTEM) for images in IMAGES]


def test_logits(jobs, checkpoint, kernel_set):
    model = checkpoint("idefics3")
    assert_matches(jobs.run(ROWS, model=model, system=SYSTEM), model, CHATS)


def test_tags_stay_in_the_answer_but_the_end_does_not(jobs, checkpoint):
    plain = reference(checkpoint("idefics3"))
    result = jobs.run(ROWS, model=checkpoint("idefics3"), system=SYSTEM, max_tokens=12)
    assert result.column("response") == [plain.answer(chat, 12)[0] for chat in CHATS]
    assert "<loc_" in "".join(result.column("response"))
    tokens = plain.processor.tokenizer.encode("<loc_7>a cat<loc_8><end_of_utterance>")
    assert plain.answer_text(tokens) == "<loc_7>a cat<loc_8>"


def test_video_is_refused(jobs, checkpoint):
    with pytest.raises(JobError, match="video, which Idefics3 does not take"):
        jobs.run([{"video": movie(1, 2, 1)}], model=checkpoint("idefics3"), prompt="{video}")
