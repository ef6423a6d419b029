"""Turns counts into the bars and tables that the page draws."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mmbatch.jobs.report.survey import Distribution

MOST_BARS = 10
MOST_MATRIX_SIDE = 12


class Bar(NamedTuple):
    name: str
    amount: float
    share: float


def bars_of(distribution: Distribution) -> list[Bar]:
    """The commonest values. Numbers come in order, and in ranges if there are many."""
    counts, total = distribution.counts, max(distribution.total, 1)
    numbers = sorted(value for value in counts if type(value) in (int, float))
    if len(numbers) > MOST_BARS:
        pairs = _ranges(numbers, [counts[number] for number in numbers])
    elif numbers:
        pairs = [(f"{number:g}", counts[number]) for number in numbers]
    else:
        pairs = [(_name(value), count) for value, count in counts.most_common(MOST_BARS)]
    if rest := distribution.total - sum(count for _, count in pairs):
        pairs.append(("(null)" if numbers and rest == counts[None] else "(all others)", rest))
    return [Bar(name, count, count / total) for name, count in pairs]


def matrix_of(confusion: dict[str, dict[str, int]]) -> dict[str, Any] | None:
    """The part of a confusion matrix with the most rows. Each cell has its share of its label."""
    by_label = Counter({label: sum(row.values()) for label, row in confusion.items()})
    by_answer: Counter[str] = Counter()
    for row in confusion.values():
        by_answer.update(row)
    labels, answers = (
        [name for name in counts if name in dict(counts.most_common(MOST_MATRIX_SIDE))]
        for counts in (by_label, by_answer)
    )
    rows = [
        (
            label,
            [Bar(a, n := confusion[label].get(a, 0), n / (by_label[label] or 1)) for a in answers],
        )
        for label in labels
    ]
    is_cut = len(by_label) > len(labels) or len(by_answer) > len(answers)
    return {"answers": answers, "rows": rows, "is_cut": is_cut} if rows else None


def _ranges(numbers: list[float], counts: list[int]) -> list[tuple[str, int]]:
    edges = np.linspace(float(numbers[0]), float(numbers[-1]), MOST_BARS + 1)
    places = np.searchsorted(edges[1:-1], np.array(numbers, float), side="right")
    sums = np.bincount(places, counts, MOST_BARS)
    return [(f"{edges[n]:.4g} to {edges[n + 1]:.4g}", int(sums[n])) for n in range(MOST_BARS)]


def _name(value: Any) -> str:
    return "(null)" if value is None else str(value) or "(empty)"
