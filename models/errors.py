"""The three ways in which work fails: a whole job refused, a run broken off, one row failed."""

import difflib
from collections.abc import Iterable


class JobError(ValueError):
    """The job was refused before any work. The message names the cause and the cure."""


class RunError(RuntimeError):
    """The run broke off. What was committed stays."""


class RowError(ValueError):
    """One row can't be answered. The message goes into its `error` column."""


def cause_of(error: BaseException) -> str:
    """One line for a user; another library's exception keeps its type's name."""
    text = " ".join(str(error).split())
    if isinstance(error, JobError | RunError | RowError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or all of them."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Known: {', '.join(sorted(by_lower_case.values())) or 'none'}."
