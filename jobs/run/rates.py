"""How fast earlier runs were on this machine, from which a plan estimates its time."""

import json
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mmbatch.models.cache_folder import cache_folder
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.protocol import Setup

RATES_VERSION = 1
OUTPUT_WEIGHT = 3  # a generated token costs about as much as this many prompt tokens
MEMORY = 0.5  # the share of earlier runs' work that still counts after one more


class Work(NamedTuple):
    """What one run did, and how long it took."""

    encoder_units: int
    prefill_tokens: int
    output_tokens: int
    generations: int  # requests that generated tokens
    total_seconds: float
    seconds: dict[str, float]  # by stage


class _Rate(NamedTuple):
    """Sums, so that a long run outweighs a trial. The cost is seconds, or for "length" tokens."""

    amount: float
    cost: float


def remember_rates(setup: Setup, work: Work) -> None:
    """Adds a run to the rates on disk. A failure to write them costs nothing."""
    if not (work.seconds["encode"] or work.seconds["generate"]):
        return
    rates = _read(setup)
    for name, new in _rates_of(work).items():
        if new.amount:
            old = rates.get(name, _Rate(0, 0))
            rates[name] = _Rate(MEMORY * old.amount + new.amount, MEMORY * old.cost + new.cost)
    file = _file(setup)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"version": RATES_VERSION, "rates": rates}))
        unfinished.replace(file)


def estimate_seconds(
    setup: Setup, encoder_units: int, prefill_tokens: int, answers_by_cap: dict[int, int]
) -> float | None:
    """None until runs of this model here have done each kind of work that is needed."""
    unit_costs = {name: rate.cost / rate.amount for name, rate in _read(setup).items()}
    output_tokens = 0.0
    for cap, answers in answers_by_cap.items():
        output_tokens += min(cap, unit_costs.get("length", cap)) * answers
    amounts = {"encode": encoder_units, "generate": _weighted(prefill_tokens, output_tokens)}
    needed = {name: amount for name, amount in amounts.items() if amount}
    if not needed.keys() <= unit_costs.keys():
        return None
    if needed:  # otherwise no model is loaded
        needed["startup"] = 1
    return sum(unit_costs[name] * amount for name, amount in needed.items())


def _rates_of(work: Work) -> dict[str, _Rate]:
    seconds = work.seconds
    # Stages overlap on several workers, and what is not a stage's takes time too.
    busy = seconds["encode"] + seconds["generate"]
    stretch = (work.total_seconds - seconds["startup"]) / busy
    tokens = _weighted(work.prefill_tokens, work.output_tokens)
    return {
        # A long scan goes on after the start.
        "startup": _Rate(1, max(0.0, seconds["startup"] - seconds["scan"])),
        "encode": _Rate(work.encoder_units, seconds["encode"] * stretch),
        "generate": _Rate(tokens, seconds["generate"] * stretch),
        "length": _Rate(work.generations, work.output_tokens),
    }


def _weighted(prefill_tokens: float, output_tokens: float) -> float:
    return prefill_tokens + OUTPUT_WEIGHT * output_tokens


def _file(setup: Setup) -> Path:
    key = hash_fields(
        setup.fingerprint, platform.node(), setup.device, setup.precision, str(bool(setup.remote))
    )
    return cache_folder() / "rates" / f"{key.hex()[:32]}.json"


def _read(setup: Setup) -> dict[str, _Rate]:
    """Empty if the file is missing, damaged or of another version."""
    rates = {}
    try:
        record = json.loads(_file(setup).read_bytes())
        if record["version"] != RATES_VERSION:
            return {}
        for name, (amount, cost) in record["rates"].items():
            if amount:
                rates[name] = _Rate(float(amount), float(cost))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return rates
