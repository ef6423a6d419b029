import json
import shutil

import pytest

from mmbatch import JobError
from tests.support.jobs import SYSTEM, assert_matches, chat_of, questions

pytestmark = pytest.mark.usefixtures("no_fallback")
TEXTS = ["Is there a cat?", "Is there a car?", "Describe this. " * 30]
ROWS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize("engine", [{}, {"prefix_cache": False, "batch_tokens": 16}])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits(jobs, checkpoint, family, engine, kernel_set):
    result = jobs.run(ROWS, model=checkpoint(family), prompt="{text}", system=SYSTEM, engine=engine)
    assert_matches(result, checkpoint(family), [chat_of(text, system=SYSTEM) for text in TEXTS])


def test_media_is_refused_with_what_is_supported(jobs, checkpoint):
    with pytest.raises(
        JobError, match=r"'image' holds image.*\nSupported: .*Qwen3-VL \(image, video\)"
    ):
        jobs.run(questions(), model=checkpoint("llama"))


def changed(checkpoint, folder, **keys):
    shutil.copytree(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def test_a_sliding_window_ends_the_context(jobs, checkpoint, tmp_path):
    keys = {
        "use_sliding_window": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention"] * 4,
    }
    errors = jobs.run(
        ROWS, model=changed(checkpoint("qwen2"), tmp_path / "m", **keys), prompt="{text}"
    ).column("error")
    assert errors[:2] == [None, None]
    assert "context length of 64" in errors[2]
