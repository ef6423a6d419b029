"""Tells an answer that is stuck in a cycle from one that only repeats a little. It reads text."""

import re

LONGEST_CYCLE = 4000  # in characters, like all lengths here
WINDOW = 3 * LONGEST_CYCLE
PROBE = 16  # the end of the text, whose earlier places give the cycles to try
STRIDE = 8

_CELL_MARK = re.compile(r"[|\t{}\u2502]|</?t[dhr]\b|<[a-z]cel>|\\\\")  # also of JSON and LaTeX
_FILLER = re.compile(r"[\s\d!-/:-@\[-`{-~\u00b7\u2010-\u2027\u2500-\u25ff\u2610]")


def ends_in_loop(text: str) -> bool:
    """For an answer that is being written."""
    text = text[-WINDOW:]
    probe = text[-PROBE:]
    place = text.rfind(probe, 0, len(text) - 1)
    while place >= 0:
        cycle = text[place + len(probe) :]
        if not cycle or 3 * len(cycle) > len(text):
            return False
        is_shortest = (cycle * 2).find(cycle, 1) == len(cycle)
        if is_shortest and text.endswith(cycle * 3) and text.endswith(cycle * _copies(cycle)):
            return True
        place = text.rfind(probe, 0, place + len(probe) - 1)
    return False


def loop_end(text: str) -> int | None:
    """For a finished answer: about where it would have been stopped. None if it has no loop."""
    for stop in [*range(STRIDE, len(text), STRIDE), len(text)]:
        if ends_in_loop(text[max(0, stop - WINDOW) : stop]):
            return stop
    return None


def _copies(cycle: str) -> int:
    """How many in a row make a loop. Rules, numbers and table rows often repeat rightly."""
    length = len(cycle)
    is_mostly_filler = 2 * len(_FILLER.findall(cycle)) > length + cycle.count(" ")
    if is_mostly_filler or _CELL_MARK.search(cycle) or cycle.isspace():
        return max(400 // length, min(32, 3000 // length), 3)
    if length >= 100:
        return 3
    return max(100 // length, 5)
