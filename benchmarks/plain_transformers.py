"""The baseline: a workload answered by plain transformers, in batches of 8.

It uses bfloat16 where the hardware has it, and shares no code with mmbatch.
"""

import argparse
import io
import string
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

BATCH_ROWS = 8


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
        if column and isinstance(row[column], dict):
            image = Image.open(io.BytesIO(row[column]["bytes"])).convert("RGB")
            content.append({"type": "image", "image": image})
        elif column:
            content.append({"type": "text", "text": str(row[column])})
    return {"role": role, "content": content}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    job = yaml.safe_load(args.job.read_text())
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", fastest_dtype()
    processor = AutoProcessor.from_pretrained(job["model"], padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype=dtype).to(device)
    templates = {"system": job.get("system"), "user": job["prompt"]}
    responses = []
    for batch in pq.ParquetFile(args.job.parent / job["input"]).iter_batches(BATCH_ROWS):
        chats = [
            [message(role, template, row) for role, template in templates.items() if template]
            for row in batch.to_pylist()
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
        ).to(device, dtype)
        tokens = model.generate(
            **inputs, max_new_tokens=job["max_tokens"], do_sample=False, use_cache=True
        )
        answers = tokens[:, inputs["input_ids"].shape[1] :]
        responses += processor.batch_decode(answers, skip_special_tokens=True)
    pq.write_table(pa.table({"response": [text.strip() for text in responses]}), args.output)


if __name__ == "__main__":
    main()
