"""Unique photos, as the lines of an OpenAI batch file. Each line has its own limit of tokens."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.media import picture

ANSWER_TOKENS = (30, 100)
QUESTION = "Describe this image in detail."


def write_lines(folder: Path, rows: int, size: tuple[int, int]) -> Path:
    """The photos have grain, so that they cost as much to decode as a camera's."""
    random = np.random.default_rng(0)
    grain = Image.fromarray(random.integers(0, 256, (size[1], size[0], 3), np.uint8))
    limits = random.integers(*ANSWER_TOKENS, rows, endpoint=True).tolist()
    folder.mkdir()

    def line(number: int) -> str:
        photo = folder / f"{number}.jpg"
        Image.blend(picture(number, size), grain, 0.1).save(photo, quality=90)
        content = [
            {"type": "image_url", "image_url": {"url": str(photo)}},
            {"type": "text", "text": QUESTION},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": limits[number]}
        return json.dumps({"custom_id": str(number), "body": body}) + "\n"

    with ThreadPoolExecutor() as threads:
        (folder / "lines.jsonl").write_text("".join(threads.map(line, range(rows))))
    return folder / "lines.jsonl"
