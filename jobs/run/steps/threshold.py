"""Chooses a cascade's threshold from rows that were asked both ways.

A cheap answer counts if its confidence is above the threshold. A lower threshold can only add
disagreements, so one bound serves for all thresholds at once: if a sample of n may have k of them,
the threshold is the confidence of the (k + 1)th surest disagreement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RISK = 0.05  # that a threshold gives less than `agreement`
SAMPLED_SHARE = 0.05
# Of disagreements that a sample would have at exactly `agreement`: 160 and 1,000 rows at 0.95.
LEAST_EXPECTED = 8
MOST_EXPECTED = 50
MOST_COST = 0.95  # of asking in full. Above it, a cascade does not pay


class Trial(NamedTuple):
    """One row, asked both ways."""

    confidence: float  # of the cheap answer. 0 if it failed
    agrees: bool
    cheap_cost: float
    full_cost: float


@dataclass
class Calibration:
    """What is known of one cascade. It is kept with the output."""

    agreement: float
    is_settled: bool = False  # whether a sample has decided
    threshold: float | None = None  # None asks in full
    cost: float | None = None  # with that threshold, or the one that did not pay; in full it is 1
    trials: list[Trial] = field(default_factory=list)  # since it was settled
    rows_covered: int = 0  # that the last sample stood for, until all have their answers

    @property
    def rows_lacking(self) -> int:
        """To settle it."""
        return 0 if self.is_settled else self._size(LEAST_EXPECTED) - len(self.trials)

    def sample_size(self, new_rows: int) -> int:
        share = min(math.ceil(SAMPLED_SHARE * new_rows), self._size(MOST_EXPECTED))
        return min(new_rows, max(share, self.rows_lacking))

    def accepts(self, confidence: float) -> bool:
        return self.threshold is not None and confidence > self.threshold

    def add(self, trials: Sequence[Trial]) -> None:
        """A random sample of the new rows. If it refutes the threshold, the older ones go too."""
        self.trials += trials
        if self._refute(trials) or self._refute(self.trials):
            self.is_settled, self.threshold, self.cost = False, None, None
            self.trials = list(trials)
        if len(self.trials) >= self._size(LEAST_EXPECTED):
            self._settle()

    def _size(self, expected: int) -> int:
        return math.ceil(expected / (1 - self.agreement) - 1e-6)

    def _refute(self, trials: Sequence[Trial]) -> bool:
        wrong = sum(self.accepts(one.confidence) and not one.agrees for one in trials)
        return wrong > 0 and 1 - at_most(wrong - 1, len(trials), 1 - self.agreement) < RISK

    def _settle(self) -> None:
        trials = self.trials
        allowed = 0
        while at_most(allowed + 1, len(trials), 1 - self.agreement) <= RISK:
            allowed += 1
        wrong = sorted((one.confidence for one in trials if not one.agrees), reverse=True)
        threshold = wrong[allowed] if allowed < len(wrong) else 0.0
        cost = sum(one.cheap_cost for one in trials)
        cost += sum(one.full_cost for one in trials if one.confidence <= threshold)
        self.cost = cost / (sum(one.full_cost for one in trials) or 1)
        self.threshold = threshold if self.cost <= MOST_COST else None
        self.is_settled = True
        self.trials = []


def at_most(count: int, tries: int, chance: float) -> float:
    """The binomial distribution's probability of no more than `count`."""
    total = 0.0
    for hits in range(min(count, tries) + 1):
        ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
        total += math.exp(ways + hits * math.log(chance) + (tries - hits) * math.log1p(-chance))
    return total
