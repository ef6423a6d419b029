"""How fast earlier runs were on this machine, from which a plan estimates its time."""

import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmbatch.models.cache_folder import cache_folder
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.protocol import Setup

RATES_VERSION = 1
OUTPUT_WEIGHT = 3  # a generated token costs about as much as this many prompt tokens
MEMORY = 0.5  # the share of earlier runs' work that still counts after one more


class Work(NamedTuple):
    encoder_units: int
    prefill_tokens: int
    output_tokens: int
    generations: int  # requests that generated tokens
    total_seconds: float
    seconds: dict[str, float]


def remember_rates(setup: Setup, work: Work) -> None:
    """Sums of work and of time, so that a long run outweighs a trial. A failure costs nothing."""
    seconds = work.seconds
    if not (seconds["encode"] or seconds["generate"]):
        return
    # Stages overlap on several workers, and what is not a stage's takes time too.
    busy = seconds["encode"] + seconds["generate"]
    stretch = (work.total_seconds - seconds["startup"]) / busy
    amounts = {
        "startup": (1, seconds["startup"] - seconds["scan"]),
        "encode": (work.encoder_units, seconds["encode"] * stretch),
        "generate": (
            _weighted(work.prefill_tokens, work.output_tokens),
            seconds["generate"] * stretch,
        ),
        "length": (work.generations, work.output_tokens),
    }
    rates, file = _read(setup), _file(setup)
    for name, pair in amounts.items():
        if pair[0]:
            earlier = rates.get(name, (0, 0))
            rates[name] = [MEMORY * old + new for old, new in zip(earlier, pair, strict=True)]
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"version": RATES_VERSION, "rates": rates}))
        unfinished.replace(file)


def estimate_seconds(
    setup: Setup, encoder_units: int, prefill_tokens: int, answers_by_cap: dict[int, int]
) -> float | None:
    """None until runs of this model here have done each kind of work that is needed."""
    rates = {name: cost / amount for name, (amount, cost) in _read(setup).items()}
    output = sum(min(cap, rates.get("length", cap)) * n for cap, n in answers_by_cap.items())
    amounts = {"encode": encoder_units, "generate": _weighted(prefill_tokens, output)}
    needed = {name: amount for name, amount in amounts.items() if amount}
    if not needed.keys() <= rates.keys():
        return None
    return sum(
        rates[name] * amount for name, amount in (needed and needed | {"startup": 1}).items()
    )


def _weighted(prefill_tokens: float, output_tokens: float) -> float:
    return prefill_tokens + OUTPUT_WEIGHT * output_tokens


def _file(setup: Setup) -> Path:
    where = platform.node(), setup.device, setup.precision, str(bool(setup.remote))
    return cache_folder() / "rates" / f"{hash_fields(setup.fingerprint, *where).hex()[:32]}.json"


def _read(setup: Setup) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(_file(setup).read_bytes())
        if record["version"] == RATES_VERSION:
            pairs = record["rates"].items()
            return {name: (float(amount), float(cost)) for name, (amount, cost) in pairs if amount}
    return {}
