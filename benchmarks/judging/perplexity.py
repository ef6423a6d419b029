"""The perplexity of float32's answers in another precision, which is fed them token by token.

Both precisions run through the engine. float32's answers are kept in the cache folder.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from blake3 import blake3
from torch import Tensor

from benchmarks.judging.targets import MOST_PERPLEXITY_RISE, verdict
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Sequence


class Scored(NamedTuple):
    """An answer, with the log-probability that a precision gives each of its tokens."""

    tokens: list[int]
    logprobs: list[float]


Answers = dict[str, Scored]
"""By request hash, which here leaves out the precision."""


def score(job: Job, forced: Answers | None = None) -> Answers:
    """Runs the job in this process. With `forced`, those tokens replace the likeliest."""
    answers: Answers = {}
    answer_settings = Job.answer_settings

    def in_any_precision(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        settings = answer_settings(*arguments, **keywords)
        settings.pop("precision", None)
        return settings

    def pick(sampler: Sampler, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        tokens = []
        for sequence, logprobs in zip(sequences, logits.float().log_softmax(-1), strict=True):
            name = sequence.name.hex()
            if not sequence.output:
                answers[name] = Scored([], [])
            answer = answers[name]
            token = forced[name].tokens[len(answer.tokens)] if forced else int(logprobs.argmax())
            answer.tokens.append(token)
            answer.logprobs.append(float(logprobs[token]))
            tokens.append(token)
        return torch.tensor(tokens)

    with (
        patch.object(Job, "answer_settings", in_any_precision),
        patch.object(Sampler, "pick", pick),
    ):
        report = run_job(job)
    if report["rows_failed"] or not answers:
        raise SystemExit(f"In {job.precision}, the engine did not answer every row.")
    return answers


def perplexity(answers: Answers) -> float:
    logprobs = []
    for answer in answers.values():
        logprobs += answer.logprobs
    return math.exp(-fmean(logprobs))


def float32_answers(job: Job) -> Answers:
    """They are computed once for a model, its settings and its input."""
    settings = job.answer_settings(find_checkpoint(job.model, job.revision).fingerprint())
    recipe = json.dumps([settings, job.limit]).encode() + Path(job.input).read_bytes()
    file = cache_folder() / "benchmarks" / f"float32-{blake3(recipe).hexdigest(12)}.json"
    if not file.exists():
        answers = score(job)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(answers))
    return {name: Scored(*answer) for name, answer in json.loads(file.read_text()).items()}


def judge(job_file: Path, precision: str, store: Path | None, limit: int | None = None) -> str:
    """`store` may hold the items' embeddings in this precision already."""
    with tempfile.TemporaryDirectory() as scratch:

        def job_in(name: str, output: str) -> Job:
            settings = {
                "precision": name,
                "output": Path(scratch, output),
                "store": store or Path(scratch, "store"),
                "device": "cpu",
                "scheduler": "inline",
                "progress": False,
            }
            if limit:
                settings["limit"] = limit
            return load_job(job_file, settings)

        exact = float32_answers(job_in("float32", "exact"))
        rounded = score(job_in(precision, "rounded"), exact)
    tokens = sum(len(answer.tokens) for answer in rounded.values())
    ratio = perplexity(rounded) / perplexity(exact)
    figure = (
        f"perplexity of float32's {len(rounded)} answers ({tokens} tokens): "
        f"{perplexity(rounded):.4f} in {precision}, {perplexity(exact):.4f} in float32: "
        f"{ratio:.3f}x"
    )
    return verdict(figure, ratio <= MOST_PERPLEXITY_RISE, MOST_PERPLEXITY_RISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="with one Parquet file as its input")
    parser.add_argument("--precision", default="int8-full")
    parser.add_argument("--store", type=Path, help="else an empty one is used")
    parser.add_argument("--limit", type=int, help="take only the first rows")
    args = parser.parse_args()
    print(judge(args.job, args.precision, args.store, args.limit))


if __name__ == "__main__":
    main()
