"""95% confidence intervals."""

import math
from typing import NamedTuple

Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share_of(hits: int, count: int) -> Estimate:
    """Wilson's interval, which also holds near 0 and 1."""
    share = hits / count
    shrink = 1 + Z**2 / count
    middle = (share + Z**2 / (2 * count)) / shrink
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / shrink
    return Estimate(share, max(0.0, middle - spread), min(1.0, middle + spread))


def paired_difference(gained: int, lost: int, count: int) -> Estimate:
    """Of two accuracies on the same rows. Agresti and Min's interval, which adds two rows."""
    rows = count + 2
    difference = (gained - lost) / rows
    spread = Z * math.sqrt(((gained + lost + 1) / rows - difference**2) / rows)
    return Estimate(
        (gained - lost) / count, max(-1.0, difference - spread), min(1.0, difference + spread)
    )
