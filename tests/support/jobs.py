"""Runs jobs for tests, and holds their logits against plain transformers."""

import functools
import io
import itertools
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import mmbatch
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.hardware import choose_placement
from mmbatch.models.inputs.processed import Video
from tests.support.media import photo

TOLERANCE = 1e-4
SYSTEM = "You check photos. Describe this image in detail, and say what moves in it."


@dataclass
class Trace:
    """What the engine computed for one request."""

    prompt: list
    output: list = field(default_factory=list)
    logits: list = field(default_factory=list)


@dataclass
class Result:
    report: dict
    rows: list
    traces: dict

    def column(self, name):
        return [row[name] for row in self.rows]

    def trace(self, index):
        return self.traces[self.rows[index]["request_hash"]]

    def first_logits(self, index):
        return self.trace(index).logits[0]


@dataclass
class ErrorRatio:
    median: float
    largest: float


class Jobs:
    """Runs in this process, each time to a new output, on one store."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.traces = {}
        self._numbers = itertools.count()

    def settings(self, **overrides):
        return {
            "output": self.folder / f"out-{next(self._numbers)}",
            "model": self.model,
            "prompt": "{image}{question}",
            "store": self.folder / "store",
            "device": "cpu",
            "precision": "float32",
            "max_tokens": 5,
            "scheduler": "inline",
            "progress": False,
            **overrides,
        }

    def run(self, rows, **overrides):
        self.traces = {}
        source = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
        settings = self.settings(input=source, **overrides)
        report = mmbatch.run(settings)
        return Result(report, read_output(settings["output"]), self.traces)

    def record(self, sequences, logits, tokens):
        for sequence, row, token in zip(sequences, logits, tokens, strict=True):
            if not sequence.output or sequence.name.hex() not in self.traces:
                self.traces[sequence.name.hex()] = Trace(sequence.prompt.token_ids)
            trace = self.traces[sequence.name.hex()]
            trace.logits.append(row.float().cpu())
            trace.output.append(token)


def read_output(folder):
    rows = pq.read_table(folder).to_pylist()
    return sorted(rows, key=lambda row: (row["row_index"], row.get("part_index", 0)))


def questions(photos=3, each=3):
    """Several questions on each photo, with no two rows of one photo side by side."""
    things = ["a cat", "a car", "a cart in the image", "an image", "a video", "it"][:each]
    return [
        {"image": photo(seed), "question": f"Is there {thing}?"}
        for thing in things
        for seed in range(photos)
    ]


def chat_of(*parts, system=None):
    """A transformers chat from text, image bytes, decoded videos and samples."""

    def content(part):
        if isinstance(part, bytes):
            return {"type": "image", "image": Image.open(io.BytesIO(part)).convert("RGB")}
        kind = {str: "text", Video: "video", np.ndarray: "audio"}[type(part)]
        return {"type": kind, kind: part}

    turns = {"system": [system] if system else [], "user": parts}
    return [{"role": role, "content": list(map(content, p))} for role, p in turns.items() if p]


@functools.cache
def reference(folder, precision="float32"):
    family = find_checkpoint(str(folder)).family.family_class()(folder, {})
    return family.reference(choose_placement("cpu", precision))


@torch.inference_mode()
def full_forward(model, inputs, generated):
    """The logits from the prompt's last token on. A generated placeholder is a plain token."""
    generated, length = torch.tensor([generated], dtype=torch.int64), inputs["input_ids"].shape[1]
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    for name in {"input_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(generated)], 1)

    def embed_generated(module, args, output):
        if output.shape[:2] == inputs["input_ids"].shape:
            output[:, length:] = module.weight[generated]

    with model.get_input_embeddings().register_forward_hook(embed_generated):
        return model(**inputs, use_cache=False).logits[0, length - 1 :]


def logit_error(trace, folder, chat):
    """The largest difference from a full forward pass, over every step."""
    plain = reference(folder)
    inputs = plain.inputs(chat)
    assert trace.prompt == inputs["input_ids"][0].tolist()
    expected = full_forward(plain.model, inputs, trace.output[:-1])
    return float((torch.stack(trace.logits) - expected).abs().max())


def assert_matches(result, folder, chats, tolerance=TOLERANCE):
    assert result.column("error") == [None] * len(chats)
    for index, chat in enumerate(chats):
        error = logit_error(result.trace(index), folder, chat)
        assert error < tolerance, f"row {index} is off by {error}"


def error_ratio(result, folder, chats):
    """Our logits' error over that of transformers in the run's precision, on the same tokens.

    Both are measured from transformers in float32, step by step.
    """
    exact = reference(folder)
    rounded = reference(folder, result.report["precision"])
    ours = []
    theirs = []
    for index, chat in enumerate(chats):
        trace = result.trace(index)
        expected = full_forward(exact.model, exact.inputs(chat), trace.output[:-1])
        plain = full_forward(rounded.model, rounded.inputs(chat), trace.output[:-1])
        ours.append((torch.stack(trace.logits) - expected).norm(dim=1))
        theirs.append((plain.float() - expected).norm(dim=1))
    ours = torch.cat(ours)
    theirs = torch.cat(theirs)
    return ErrorRatio(float(ours.median() / theirs.median()), float(ours.max() / theirs.max()))
