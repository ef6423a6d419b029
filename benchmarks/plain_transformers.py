"""The baseline: a workload answered by plain transformers, in batches of 8.

It uses bfloat16 where the hardware has it, and shares no code with mmbatch.
"""

import argparse
import io
import json
import string
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoModelForSpeechSeq2Seq, AutoProcessor

BATCH_ROWS = 8
Row = dict[str, Any]


def fastest_dtype() -> torch.dtype:
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32


def message(role: str, template: str, row: dict[str, Any]) -> dict[str, Any]:
    content: list[dict[str, Any]] = []
    for literal, column, _, _ in string.Formatter().parse(template):
        if literal:
            content.append({"type": "text", "text": literal})
        if column and isinstance(cell := row[column], dict | bytes):
            data = cell if isinstance(cell, bytes) else cell["bytes"]
            image = Image.open(io.BytesIO(data)).convert("RGB")
            content.append({"type": "image", "image": image})
        elif column:
            content.append({"type": "text", "text": str(row[column])})
    return {"role": role, "content": content}


def answer_photos(job: Row, rows: list[Row], processor: Any, model: Any) -> list[str]:
    templates = {"system": job.get("system"), "user": job["prompt"]}
    chats = [
        [message(role, template, row) for role, template in templates.items() if template]
        for row in rows
    ]
    inputs = processor(
        text=processor.apply_chat_template(chats, add_generation_prompt=True),
        images=[
            [part["image"] for turn in chat for part in turn["content"] if "image" in part]
            for chat in chats
        ],
        padding=True,
        return_tensors="pt",
        **job.get("processor", {}),
    ).to(model.device, model.dtype)
    tokens = model.generate(
        **inputs, max_new_tokens=job["max_tokens"], do_sample=False, use_cache=True
    )
    answers = tokens[:, inputs["input_ids"].shape[1] :]
    return list(processor.batch_decode(answers, skip_special_tokens=True))


def transcribe(job: Row, rows: list[Row], processor: Any, model: Any) -> list[str]:
    recordings = []
    for row in rows:
        resampler = av.AudioResampler("flt", "mono", 16_000)
        with av.open(io.BytesIO(row["audio"]["bytes"])) as container:
            frames = [*container.decode(audio=0), None]
        pieces = [one.to_ndarray()[0] for frame in frames for one in resampler.resample(frame)]
        recordings.append(np.concatenate(pieces))
    inputs = processor(recordings, sampling_rate=16_000, return_tensors="pt")
    inputs = inputs.to(model.device, model.dtype)
    tokens = model.generate(**inputs, max_new_tokens=job["max_tokens"], **job["audio"])
    return list(processor.batch_decode(tokens, skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--limit", type=int, help="answer only the first rows")
    args = parser.parse_args()
    job = yaml.safe_load(args.job.read_text())
    device, hears = "cuda" if torch.cuda.is_available() else "cpu", "audio" in job
    processor = AutoProcessor.from_pretrained(job["model"])
    processor.tokenizer.padding_side = "left"  # recordings are padded on the right
    kind = AutoModelForSpeechSeq2Seq if hears else AutoModelForImageTextToText
    model = kind.from_pretrained(job["model"], dtype=args.precision or fastest_dtype()).to(device)
    started, responses = time.perf_counter(), []
    for batch in pq.ParquetFile(args.job.parent / job["input"]).iter_batches(BATCH_ROWS):
        answer = transcribe if hears else answer_photos
        rows = batch.to_pylist()
        if args.limit is not None:
            rows = rows[: args.limit - len(responses)]
        if not rows:
            break
        responses += [text.strip() for text in answer(job, rows, processor, model)]
    pq.write_table(pa.table({"response": responses}), args.output / "answers.parquet")
    (args.output / "steady.json").write_text(json.dumps(time.perf_counter() - started))


if __name__ == "__main__":
    main()
