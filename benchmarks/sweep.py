"""Tries a tiny checkpoint of every type that transformers offers, and writes the docs' table.

python -m benchmarks.sweep            # all types; rewrites the table
python -m benchmarks.sweep llava opt  # these types; only prints
"""

import argparse
import gc
import json
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.errors import cause_of
from mmbatch.models.families import FAMILIES
from mmbatch.pipeline.engine.sampler import Sampler
from tests.support import tiny_any
from tests.support.jobs import Jobs
from tests.support.sweep import Outcome, try_checkpoint

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
START = "<!-- From here, `make sweep` writes. -->"
END = "<!-- Up to here. -->"
CPU_SECONDS = 30  # for each type
MEMORY_BYTES = 6 << 30
LEAST_IN_ENGINE = {"image": 20, "text": 30}


class OutOfTime(BaseException):
    """No handler in the library may take it for the model's own error."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--results", type=Path, help="JSON Lines; without types, it is resumed")
    arguments = parser.parse_args()
    offered = tiny_any.offered_types()
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        _confine(Path(scratch))
        results = arguments.results or Path(scratch) / "results.jsonl"
        if results.exists() and not arguments.types:
            for line in results.read_text().splitlines():
                name, fields = json.loads(line)
                outcomes[name] = Outcome(**fields)
        for name in arguments.types or sorted(offered.keys() - outcomes.keys()):
            gc.collect()
            gc.freeze()  # or each collection would go through all that has been imported
            started = time.process_time()
            outcome = outcomes[name] = _try_type(name, offered[name], Path(scratch) / "type")
            with results.open("a") as file:
                print(json.dumps([name, asdict(outcome)]), file=file)
            figures = f"{outcome.error or 0:.0e}, {time.process_time() - started:.0f} s"
            print(f"{name}: {outcome.kind} ({figures}) {outcome.note:.200}", flush=True)
    counts = Counter((offered[name], outcome.kind) for name, outcome in outcomes.items())
    print(*(f"{modality} {kind}: {n}" for (modality, kind), n in sorted(counts.items())), sep="\n")
    if any(kind == "WRONG" for _, kind in counts):
        sys.exit("A type gave wrong answers.")
    if not arguments.types:
        _write_table(outcomes, offered)
        strained = Counter(
            offered[name] for name, one in outcomes.items() if one.kind == "engine" and not one.note
        )
        print(f"In the engine, with preemption and prefix reuse: {dict(strained)}")
        if any(strained[modality] < least for modality, least in LEAST_IN_ENGINE.items()):
            sys.exit(f"That is fewer than {LEAST_IN_ENGINE}.")


def _confine(scratch: Path) -> None:
    """Verdicts and rates stay out of the user's cache. Compiled kernels are shared."""
    kernels = cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    cache_folder().mkdir()
    (cache_folder() / "kernels").symlink_to(kernels)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, mock.Mock(side_effect=OutOfTime))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _try_type(name: str, modality: str, scratch: Path) -> Outcome:
    jobs = Jobs(scratch, None)
    sample = Sampler.__call__

    def recording(sampler: Sampler, logits: Any, sequences: Any) -> list[int]:
        before = logits.clone()
        tokens = sample(sampler, logits, sequences)
        jobs.record(sequences, before, tokens)
        return tokens

    is_built = False
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        folder = tiny_any.build(name, scratch / "model", modality)
        is_built = True
        with mock.patch.object(Sampler, "__call__", recording):
            return try_checkpoint(jobs, folder, modality)
    except OutOfTime:
        return Outcome("not built", f"it takes over {CPU_SECONDS} s")
    except Exception as error:
        return Outcome("WRONG" if is_built else "not built", cause_of(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        shutil.rmtree(scratch, ignore_errors=True)


def _without_details(cause: str) -> str:
    """So that types with the same kind of cause share a row."""
    if cause.startswith("it has layers of the kind"):
        return "it has recurrent, convolution, sparse or chunked layers"
    return re.sub(r" \(.*| by [\d.]+%", "", cause)


def _write_table(outcomes: dict[str, Outcome], offered: dict[str, str]) -> None:
    groups = defaultdict(list)
    for name, outcome in sorted(outcomes.items()):
        if outcome.kind == "engine":
            family = "own" if name in FAMILIES else "generic"
            row = ("Engine", f"{family} family; tried on {offered[name]}")
        elif outcome.kind == "transformers":
            row = ("transformers", _without_details(outcome.note))
        else:
            row = (outcome.kind.capitalize(), "")
        groups[row].append(f"`{name}`")
    order = ["Engine", "transformers", "Refused", "Not built"]
    lines = [f"With transformers {transformers.__version__}:", ""]
    lines += ["| Runs on | Why | Count | `model_type` |", "|---|---|---|---|"]
    for row in sorted(groups, key=lambda row: (order.index(row[0]), row[1])):
        lines.append(f"| {row[0]} | {row[1]} | {len(groups[row])} | {', '.join(groups[row])} |")
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text("\n".join([before + START, *lines, END + rest.split(END)[1]]))


if __name__ == "__main__":
    main()
