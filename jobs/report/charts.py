"""Turns counts into the bars and tables that the page draws."""

from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mmbatch.jobs.report.survey import Distribution

MOST_BARS = 10
MOST_MATRIX_SIDE = 12


class Bar(NamedTuple):
    name: str
    amount: float
    share: float  # of the bar's full length, from 0 to 1


class Matrix(NamedTuple):
    answers: list[str]
    rows: dict[str, list[Bar]]  # by label, with a cell for each of `answers`
    is_cut: bool


def bars_of(distribution: Distribution) -> list[Bar]:
    """The commonest values. Numbers come in order, and in ranges if there are many."""
    counts = distribution.counts
    numbers = sorted(value for value in counts if type(value) in (int, float))
    if len(numbers) > MOST_BARS:
        pairs = _ranges(numbers, [counts[number] for number in numbers])
    elif numbers:
        pairs = [(f"{number:g}", counts[number]) for number in numbers]
    else:
        pairs = [(_name(value), count) for value, count in counts.most_common(MOST_BARS)]
    rest = distribution.total - sum(count for _, count in pairs)
    if rest:
        is_only_nulls = numbers and rest == counts[None]
        pairs.append(("(null)" if is_only_nulls else "(all others)", rest))
    total = max(distribution.total, 1)
    return [Bar(name, count, count / total) for name, count in pairs]


def matrix_of(confusion: dict[str, dict[str, int]]) -> Matrix | None:
    """The part of a confusion matrix with the most rows. Each cell has its share of its label."""
    if not confusion:
        return None
    by_label: Counter[str] = Counter()
    by_answer: Counter[str] = Counter()
    for label, counts in confusion.items():
        by_label[label] = sum(counts.values())
        by_answer.update(counts)
    answers = _commonest(by_answer)
    rows: dict[str, list[Bar]] = {}
    for label in _commonest(by_label):
        rows[label] = []
        for answer in answers:
            count = confusion[label].get(answer, 0)
            rows[label].append(Bar(answer, count, count / max(by_label[label], 1)))
    is_cut = len(by_label) > len(rows) or len(by_answer) > len(answers)
    return Matrix(answers, rows, is_cut)


def _commonest(counts: Counter[str]) -> list[str]:
    """In their order in `counts`."""
    kept = dict(counts.most_common(MOST_MATRIX_SIDE))
    return [name for name in counts if name in kept]


def _ranges(numbers: list[float], counts: list[int]) -> list[tuple[str, int]]:
    edges = np.linspace(float(numbers[0]), float(numbers[-1]), MOST_BARS + 1)
    places = np.searchsorted(edges[1:-1], np.array(numbers, float), side="right")
    sums = np.bincount(places, counts, MOST_BARS)
    names = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
    return list(zip(names, map(int, sums), strict=True))


def _name(value: Any) -> str:
    if value is None:
        return "(null)"
    return str(value) or "(empty)"
