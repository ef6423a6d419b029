"""Draws the demo's dataset, and writes its job file."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image, ImageDraw

from mmbatch.models.errors import JobError

SHAPES = (("red", "circle"), ("blue", "square"), ("green", "triangle"), ("yellow", "circle"))
QUESTIONS = ("What color is the shape?", "What shape is this?", "Describe this picture.")
JOB = {
    "input": "shapes.parquet",
    "output": "answers",
    "store": "store",
    "model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
    "system": "You look at simple drawings, and answer in one short sentence.",
    "prompt": "{image}{question}",
    "max_tokens": 24,
    "processor": {"do_image_splitting": False},
}


def write_demo(folder: Path) -> Path:
    """Returns the job file. An earlier demo's is kept, with any changes that were made to it."""
    job_file = folder / "demo.yaml"
    if job_file.exists() and (folder / "shapes.parquet").exists():
        return job_file
    rows = []
    for question in QUESTIONS:
        for colour, shape in SHAPES:
            image = draw(colour, shape)
            rows.append({"drawing": f"{colour} {shape}", "image": image, "question": question})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "shapes.parquet").open("xb") as data, job_file.open("x") as job:
            pq.write_table(pa.Table.from_pylist(rows), data)
            yaml.safe_dump(JOB, job, sort_keys=False)
    except OSError as error:
        raise JobError(f"The demo can't write {error.filename}: {error.strerror}.") from error
    return job_file


def draw(colour: str, shape: str) -> bytes:
    image = Image.new("RGB", (384, 384), "white")
    pen = ImageDraw.Draw(image)
    box = (72, 72, 312, 312)
    if shape == "triangle":
        pen.polygon([(192, 64), (64, 312), (320, 312)], fill=colour)
    elif shape == "circle":
        pen.ellipse(box, fill=colour)
    else:
        pen.rectangle(box, fill=colour)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def format_answers(output: Path) -> str:
    rows = pq.read_table(output).sort_by("row_index").to_pylist()
    return "\n".join(
        f"{row['drawing']:15} {row['question']:25} {row['response'] or row['error']}"
        for row in rows
    )
