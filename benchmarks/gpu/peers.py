"""Answers the lines with batched transformers, or with vLLM. It uses no code of mmbatch.

It writes the rows that it answered, and the seconds that they took after a first small batch.
"""

import argparse
import json
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

BATCH_ROWS = 64
BATCHES_AHEAD = 2
FIRST_ROWS = 4


class Row(NamedTuple):
    prompt: str
    photo: str
    max_tokens: int


def read_rows(lines: Path, processor: Any) -> list[Row]:
    rows = []
    for line in lines.read_text().splitlines():
        body = json.loads(line)["body"]
        image, question = body["messages"][0]["content"]
        chat = [{"role": "user", "content": [{"type": "image"}, question]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        rows.append(Row(prompt, image["image_url"]["url"], body["max_tokens"]))
    return rows


def decoded(row: Row) -> Image.Image:
    return Image.open(row.photo).convert("RGB")


def with_transformers(
    folder: Path, processor: Any, rows: list[Row], seconds: float
) -> tuple[int, float]:
    """Threads prepare the next batches. A batch runs until its longest answer ends.

    Rows stay in the input's order, since nobody knows the lengths of real answers ahead.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length
    processor.tokenizer.padding_side = "left"
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="auto")
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def prepare(batch: list[Row]) -> tuple[list[Row], Any]:
        prompts = [row.prompt for row in batch]
        images = [[decoded(row)] for row in batch]
        return batch, processor(text=prompts, images=images, padding=True, return_tensors="pt")

    def answer(batch: list[Row], inputs: Any) -> list[str]:
        inputs = inputs.to(model.device, model.dtype)
        longest = max(row.max_tokens for row in batch)
        tokens = model.generate(**inputs, max_new_tokens=longest, do_sample=False)
        answers = tokens[:, inputs["input_ids"].shape[1] :].tolist()
        return [
            processor.decode(one[: row.max_tokens]) for one, row in zip(answers, batch, strict=True)
        ]

    answer(*prepare(rows[:FIRST_ROWS]))
    batches = deque(rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
    answered = 0
    with ThreadPoolExecutor(BATCHES_AHEAD) as threads:
        ahead = deque([threads.submit(prepare, batches.popleft())])
        ahead[0].result()  # it answers few batches, so the wait for its first would weigh too much
        started = time.perf_counter()
        while ahead and time.perf_counter() - started < seconds:
            while batches and len(ahead) <= BATCHES_AHEAD:
                ahead.append(threads.submit(prepare, batches.popleft()))
            answered += len(answer(*ahead.popleft().result()))
        return answered, time.perf_counter() - started


def with_vllm(folder: Path, rows: list[Row]) -> tuple[int, float]:
    from vllm import LLM, SamplingParams

    penalty = transformers.GenerationConfig.from_pretrained(folder).repetition_penalty or 1.0
    engine = LLM(str(folder), max_model_len=4096, limit_mm_per_prompt={"image": 1, "video": 0})

    def answer(batch: list[Row]) -> None:
        with ThreadPoolExecutor() as threads:
            images = list(threads.map(decoded, batch))
        prompts = []
        sampling = []
        for row, image in zip(batch, images, strict=True):
            prompts.append({"prompt": row.prompt, "multi_modal_data": {"image": image}})
            sampling.append(
                SamplingParams(temperature=0, max_tokens=row.max_tokens, repetition_penalty=penalty)
            )
        engine.generate(prompts, sampling, use_tqdm=False)

    answer(rows[:FIRST_ROWS])
    started = time.perf_counter()
    answer(rows[FIRST_ROWS:])  # the first are in its caches now
    return len(rows) - FIRST_ROWS, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "vLLM"])
    parser.add_argument("model", type=Path)
    parser.add_argument("lines", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--seconds", type=float, default=20, help="of transformers' batches")
    args = parser.parse_args()
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    rows = read_rows(args.lines, processor)
    if args.peer == "vLLM":
        answered, seconds = with_vllm(args.model, rows)
    else:
        answered, seconds = with_transformers(args.model, processor, rows, args.seconds)
    args.result.write_text(json.dumps({"rows": answered, "seconds": seconds}))


if __name__ == "__main__":
    main()
