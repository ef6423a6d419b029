"""What mmbatch should reach on each workload, and whether a set of timings does."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import Timing

ENCODER_BOUND = ("unique", "questions", "video")
VLLM = ("vllm-compiled", "vllm-eager")
MOST_TIMES_LIMIT = 1.15
MOST_POINTS_LOST = 1.5
LEAST_PERCENT_KEPT = 93
MOST_PERPLEXITY_RISE = 1.05

Timings = dict[str, list[Timing]]
"""Each contender's rounds."""


class Target(NamedTuple):
    """`ours` should take at most 1/`ratio` of what the best of `theirs` takes."""

    ours: str
    theirs: tuple[str, ...]
    measure: str
    ratio: float


HALF_THE_MEMORY = Target("mmbatch", VLLM, "mib", 2)
ON_ENCODER_BOUND = [
    Target("mmbatch", VLLM, "steady", 1.1),
    Target("int8-full", VLLM, "steady", 1.7),
    HALF_THE_MEMORY,
    HALF_THE_MEMORY._replace(ours="int8-full"),
]
TARGETS = dict.fromkeys(ENCODER_BOUND, ON_ENCODER_BOUND) | {
    "rerun": [Target("mmbatch", VLLM, "whole", 4), HALF_THE_MEMORY],
    "scattered": [Target("mmbatch", ("vllm-compiled",), "steady", 4)],
    "speech": [Target("mmbatch", ("transformers",), "steady", 1.5)],
    "long_speech": [Target("int8-full", ("faster-whisper",), "steady", 2.5)],
    "pages": [Target("mmbatch", VLLM, "steady", 1.3)],
}


def verdict(figure: str, is_met: bool, target: float) -> str:
    return f"  {figure}; target {target:.3g}: {'met' if is_met else 'MISSED'}"


def typical(rounds: list[Timing], measure: str) -> float:
    return median(getattr(timing, measure) for timing in rounds)


def equal_answers(one: Timing, other: Timing) -> int:
    return sum(a == b for a, b in zip(one.responses, other.responses, strict=True))


def verdicts(name: str, timings: Timings, limit: float | None) -> Iterator[str]:
    """`limit` is the seconds that the workload's arithmetic takes in the default precision."""
    for target in TARGETS.get(name, []):
        yield from _ratio(target, timings)
    if limit and name in ENCODER_BOUND and "mmbatch" in timings:
        ratio = typical(timings["mmbatch"], "steady") / limit
        figure = f"mmbatch / the limit: {ratio:.2f}x"
        yield verdict(figure, ratio <= MOST_TIMES_LIMIT, MOST_TIMES_LIMIT)
    if name == "accuracy" and "float32" in timings:
        yield from _accuracy(timings)
    if name == "long_speech":
        yield from _words(timings)


def _ratio(target: Target, timings: Timings) -> Iterator[str]:
    """It gives no verdict unless every peer has run, since the best may be among the others."""
    ours, theirs, measure, wanted = target
    peers = {label: typical(timings[label], measure) for label in theirs if label in timings}
    if ours not in timings or not peers:
        return
    best = min(peers, key=peers.__getitem__)
    ratio = peers[best] / typical(timings[ours], measure)
    figure = f"{measure}, {best} / {ours}: {ratio:.2f}x"
    absent = [label for label in theirs if label not in timings]
    if absent:
        yield f"  {figure}; target {wanted:.3g}: not judged without {', '.join(absent)}"
    else:
        yield verdict(figure, ratio >= wanted, wanted)


def _accuracy(timings: Timings) -> Iterator[str]:
    exact = timings["float32"][0]
    rows = len(exact.responses)
    yield f"  float32: {exact.report['right']} of {rows} right"
    for label, (timing, *_) in timings.items():
        if label == "float32":
            continue
        lost = 100 * (exact.report["accuracy"] - timing.report["accuracy"])
        figure = f"{label}: {timing.report['right']} right, {lost:.2f} points below float32"
        yield verdict(figure, lost <= MOST_POINTS_LOST, MOST_POINTS_LOST)
        kept = 100 * equal_answers(timing, exact) / rows
        figure = f"{label}: {kept:.1f}% of float32's answers"
        yield verdict(figure, kept >= LEAST_PERCENT_KEPT, LEAST_PERCENT_KEPT)


def _words(timings: Timings) -> Iterator[str]:
    """So that no side wins by saying less."""
    spoken = {label: _words_of(rounds[0]) for label, rounds in timings.items()}
    first = next(iter(spoken))
    for label, words in spoken.items():
        agreement = SequenceMatcher(None, words, spoken[first], autojunk=False).ratio()
        yield f"  {label}: {len(words)} words, which agree with {first}'s by {agreement:.0%}"


def _words_of(timing: Timing) -> list[str]:
    """A digit is one word, however it is written or grouped."""
    names = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    words = []
    for word in re.findall(r"\d|[^\W\d]+", " ".join(timing.responses).lower()):
        words.append(names[int(word)] if word.isdigit() else word)
    return words
