"""What `when` asks of one value."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mmbatch.jobs.spec.plain_values import plain_cell
from mmbatch.models.errors import RowError

BOUNDS = ("above", "below")
_SAME_FLAG = {"yes": "1", "1": "yes", "no": "0", "0": "no"}  # as tables often hold a flag


@dataclass(frozen=True)
class Condition:
    """Either one of `values`, in their plain form, or a number between the bounds."""

    values: frozenset[str] = frozenset()
    above: float = -math.inf
    below: float = math.inf
    plain: Callable[[Any], str] = plain_cell

    @classmethod
    def parse(cls, given: Any, plain: Callable[[Any], str] = plain_cell) -> "Condition":
        """Raises ValueError."""
        if isinstance(given, Mapping):
            return cls._between(given)
        values = given if isinstance(given, list | tuple) else [given]
        if not values or any(isinstance(value, Mapping | list | tuple) for value in values):
            raise ValueError("give a value, a list of values, or {above: X, below: Y}")
        return cls(frozenset("" if one is None else plain(one) for one in values), plain=plain)

    @classmethod
    def _between(cls, bounds: Mapping[str, Any]) -> "Condition":
        if not bounds or not bounds.keys() <= set(BOUNDS):
            raise ValueError("a range has `above`, `below` or both, and no other key")
        try:
            numbers = {name: float(bound) for name, bound in bounds.items()}
        except (TypeError, ValueError):
            raise ValueError("`above` and `below` take numbers") from None
        above, below = numbers.get("above", -math.inf), numbers.get("below", math.inf)
        if not above < below:
            raise ValueError(f"no number is above {above:g} and below {below:g}")
        return cls(above=above, below=below)

    def holds(self, value: Any) -> bool:
        """For a list, if it does for any element. Raises RowError for text in place of a number."""
        if isinstance(value, list) and value:
            return any(map(self.holds, value))
        is_missing = value is None or value == [] or value != value  # NaN, from pandas
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        text = "" if is_missing else self.plain(value)
        if self.values:
            return text in self.values or _SAME_FLAG.get(text) in self.values
        if not text:
            return False
        try:
            return self.above < float(text) < self.below
        except ValueError:
            raise RowError(f"`when` needs a number, and got {value!r:.40}") from None
