"""Whisper's timestamps: which tokens may come next, and the segments that they mark.

A segment is an opening time, text, and a closing time. Times count from the window's start.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import to_device

STEP_SECONDS = 0.02
LATEST_FIRST_STEP = 50  # as the model was trained, unless its files say otherwise
UNHEARD_SECONDS = 1.0  # at a window's end, in which an opened segment may stay empty


class Segment(NamedTuple):
    start: float  # in the recording's own time
    end: float
    tokens: list[int]


class Timed(NamedTuple):
    """What a transcript with timestamps has beside its text."""

    segments: list[Segment]
    language: str | None


class _Allowed(NamedTuple):
    text: bool
    ending: bool
    earliest: int  # of the times, in steps
    latest: int


class Timestamps:
    def __init__(self, generation: Any) -> None:
        self._first = int(generation.no_timestamps_token_id) + 1
        self._end_token = int(np.min(generation.eos_token_id))  # the tokens below it are text
        latest = getattr(generation, "max_initial_timestamp_index", None)
        self._latest_first_step = LATEST_FIRST_STEP if latest is None else int(latest)

    def constrain(self, logits: Tensor, outputs: list[list[int]], lengths: list[float]) -> Tensor:
        """For windows with these tokens so far, and these lengths in seconds."""
        rules = [self._allowed(*window) for window in zip(outputs, lengths, strict=True)]
        text, ending, earliest, latest = to_device(np.array(rules), logits.device).T.unsqueeze(2)
        logits = logits.float()
        others, times = logits[:, : self._first], logits[:, self._first :]
        steps = torch.arange(times.shape[1], device=logits.device)
        times.masked_fill_((steps < earliest) | (steps > latest), -torch.inf)
        others[:, : self._end_token].masked_fill_(text == 0, -torch.inf)
        others[:, self._end_token : self._end_token + 1].masked_fill_(ending == 0, -torch.inf)
        others[:, self._end_token + 1 :] = -torch.inf
        # The belief in a time is spread over many tokens, so their sum decides.
        is_time_due = times.logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
        others.masked_fill_(is_time_due, -torch.inf)
        return logits

    def segments(self, output: list[int], start: float, end: float) -> list[Segment]:
        """Of the window between these times. Text that is never closed lasts to its end."""
        segments: list[Segment] = []
        opened = start
        tokens: list[int] = []
        for token in [*output, None]:
            if token is not None and token < self._first:
                if token < self._end_token:
                    tokens.append(token)
                continue
            time = end if token is None else min(start + (token - self._first) * STEP_SECONDS, end)
            if tokens and time <= opened and segments:  # it was dated after the window's end
                segments[-1].tokens.extend(tokens)
            elif tokens:
                segments.append(Segment(opened if opened < time else start, time, tokens))
            opened = time
            tokens = []
        return segments

    def _allowed(self, output: list[int], length: float) -> _Allowed:
        if not output:
            return _Allowed(False, False, 0, self._latest_first_step)
        last_step = next((token for token in reversed(output) if token >= self._first), self._first)
        last_step -= self._first
        no_limit = np.iinfo(np.int32).max
        if output[-1] < self._first:
            return _Allowed(True, True, last_step + 1, no_limit)
        if len(output) > 1 and output[-2] < self._first:  # a segment has been closed
            return _Allowed(False, True, last_step, no_limit)
        # By ending here, the model would leave the rest to a window that begins at this time.
        # Ours are all cut beforehand, so those words would be lost.
        may_end = len(output) == 1 or last_step * STEP_SECONDS > length - UNHEARD_SECONDS
        return _Allowed(True, may_end, 0, -1)
