"""Reads the stretch that a cell names: `{path, start, end}`, or `film.mp4#t=10,20`."""

import re
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

from mmbatch.jobs.scan.cells import WithTimes
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.sniff import modality_of_name
from mmbatch.pipeline.request import View

_FRAGMENT = re.compile(r"#t=(?:npt:)?([^#/]{0,80})$")
_CLOCK = re.compile(r"(?:(?:([0-9]{1,6}):)?([0-9]{1,6}):)?([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)s?")


def stretch_in(value: Any, view: View | None) -> tuple[Any, View | None]:
    """The value without its stretch, and the view with it."""
    start = end = None
    if isinstance(value, WithTimes):
        value, start, end = value
    fragment = _FRAGMENT.search(value.rstrip()) if isinstance(value, str) else None
    if fragment and not modality_of_name(fragment[1]):  # else it is part of the file's name
        if _seconds(start, "start") or _seconds(end, "end") is not None:
            raise RowError("the cell names a stretch both by `#t=` and by `start` or `end`")
        value = value[: fragment.start()]
        start, _, end = fragment[1].partition(",")
    return value, with_stretch(view, start, end)


def with_stretch(view: View | None, start: Any, end: Any) -> View | None:
    """From zero to the end is the whole file, which needs no view."""
    first = _seconds(start, "start") or 0.0
    last = _seconds(end, "end")
    if last is not None and last <= first:
        raise RowError(f"the stretch's end ({last:g} s) is not after its start ({first:g} s)")
    if not first and last is None:
        return view
    return (view or View())._replace(start=first, end=last)


def _seconds(given: Any, name: str) -> float | None:
    """To the millisecond, so that float32 and text give one request hash."""
    if isinstance(given, timedelta):
        given = given.total_seconds()
    if isinstance(given, str | time):
        text = str(given).strip()
        if not text:
            return None
        clock = _CLOCK.fullmatch(text)
        if clock:
            given = 3600 * int(clock[1] or 0) + 60 * int(clock[2] or 0) + float(clock[3])
    if given is None or given != given:  # NaN, from pandas
        return None
    is_number = isinstance(given, int | float | Decimal) and not isinstance(given, bool)
    if not (is_number and 0 <= given < 10**12):
        raise RowError(
            f"the stretch's {name} is {given!r:.40}; give seconds, such as 90.5 or 1:30.5"
        )
    return round(float(given), 3)
