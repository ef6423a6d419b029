"""A workload answered by vLLM. It runs in vLLM's own environment, with no code of mmbatch."""

import argparse
import io
import json
import string
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import av
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from num2words import num2words
from PIL import Image

BLOCK_TOKENS = 32
Row = dict[str, Any]


def frames_of(content: bytes, count: int) -> tuple[list[Image.Image], str]:
    """vLLM takes no video for SmolVLM, so a clip goes as images between the model's own words."""
    with av.open(io.BytesIO(content)) as container:
        seconds = container.duration / av.time_base
        moments = [seconds * (2 * n + 1) / (2 * count) for n in range(count)]
        images, stream = [], container.streams.video[0]
        for moment in moments:
            container.seek(int(moment / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if frame.time >= moment:
                    break
            images.append(frame.to_image())
    text = (
        f"You are provided the following series of {num2words(count)} frames from a "
        f"{timedelta(seconds=int(seconds))} [H:MM:SS] video.\n"
    )
    text += "".join(f"\nFrame from {int(m) // 60:02d}:{int(m) % 60:02d}:<image>" for m in moments)
    return images, f"{text}\n\n"


def prompt_of(job: Row, row: Row, template: Any, decoded: dict[bytes, Any]) -> Row:
    """Each distinct item is decoded once, which a careful user would see to."""
    content, images = [], []
    for literal, column, _, _ in string.Formatter().parse(job["prompt"]):
        content += [{"type": "text", "text": literal}] if literal else []
        cell = row[column] if column else None
        data = cell["bytes"] if isinstance(cell, dict) else cell
        if column and not isinstance(data, bytes):
            content.append({"type": "text", "text": str(row[column])})
        elif column and "video" in job:
            if data not in decoded:
                decoded[data] = frames_of(data, job["video"]["frames"])
            images += decoded[data][0]
            content.append({"type": "text", "text": decoded[data][1]})
        elif column:
            if data not in decoded:
                decoded[data] = Image.open(io.BytesIO(data)).convert("RGB")
            images.append(decoded[data])
            content.append({"type": "image"})
    chat = [{"role": "user", "content": content}]
    if job.get("system"):
        chat.insert(0, {"role": "system", "content": [{"type": "text", "text": job["system"]}]})
    text = template(chat, add_generation_prompt=True, tokenize=False)
    return {"prompt": text, "multi_modal_data": {"image": images}}


def engine_options(job: Row, args: argparse.Namespace) -> Row:
    from vllm.config import ECTransferConfig

    processor = job.get("processor", {"do_image_splitting": False} if "video" in job else {})
    options = {
        "model": job["model"],
        "dtype": args.dtype,
        "enforce_eager": args.eager,
        "enable_prefix_caching": True,
        "block_size": BLOCK_TOKENS,
        "max_model_len": 2048,
        "max_num_batched_tokens": 2048,
        "skip_mm_profiling": True,
        "limit_mm_per_prompt": {"image": job.get("video", {}).get("frames", 1)},
        "mm_processor_kwargs": {"size": {"longest_edge": 1024}, **processor},
    }
    if args.kv_tokens:
        options["num_gpu_blocks_override"] = args.kv_tokens // BLOCK_TOKENS + 1
        options["max_model_len"] = min(2048, args.kv_tokens // BLOCK_TOKENS * BLOCK_TOKENS)
    if args.encoder_tokens:  # the step's budget is also the size of the encoder's cache
        options["max_num_batched_tokens"] = args.encoder_tokens
    if args.disk_cache:
        options["ec_transfer_config"] = ECTransferConfig(
            ec_connector="ECExampleConnector",
            ec_role="ec_both",
            ec_connector_extra_config={"shared_storage_path": str(args.disk_cache)},
        )
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--presorted", action="store_true", help="put a photo's rows together")
    parser.add_argument("--kv-tokens", type=int)
    parser.add_argument("--encoder-tokens", type=int)
    parser.add_argument("--disk-cache", type=Path)
    args = parser.parse_args()
    job = yaml.safe_load(args.job.read_text())

    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    template = AutoProcessor.from_pretrained(job["model"]).apply_chat_template
    engine = LLM(**engine_options(job, args))
    started = time.perf_counter()
    rows = pq.read_table(args.job.parent / job["input"]).to_pylist()[: job.get("limit")]
    order = list(range(len(rows)))
    if args.presorted:
        order.sort(key=lambda index: rows[index]["image"]["path"])
    decoded: dict[bytes, Any] = {}
    prompts = [prompt_of(job, rows[index], template, decoded) for index in order]
    sampling = SamplingParams(temperature=0, max_tokens=job["max_tokens"])
    results = dict(zip(order, engine.generate(prompts, sampling, use_tqdm=False), strict=True))
    responses = [results[index].outputs[0].text.strip() for index in range(len(rows))]
    args.output.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"response": responses}), args.output / "answers.parquet")
    (args.output / "steady.json").write_text(json.dumps(time.perf_counter() - started))


if __name__ == "__main__":
    main()
