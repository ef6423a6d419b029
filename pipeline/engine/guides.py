"""What watches a sequence token by token: stop strings, and a schema's grammar."""

from collections.abc import Callable
from typing import Any

from mmbatch.pipeline.engine.sequence import Sequence


class StopGuide:
    def __init__(self, stops: list[str], to_text: Callable[[list[int]], str]) -> None:
        self._stops, self._to_text = stops, to_text
        # No token is shorter than a byte, and the first of a slice may lose its leading space.
        self._reach = max(len(stop.encode()) for stop in stops) + 4

    def allowed(self) -> None:
        return None

    def follow(self, sequence: Sequence) -> None:
        tail = self._to_text(sequence.output[-self._reach :])
        if any(stop in tail for stop in self._stops):
            sequence.finish_reason = "stop"


class GrammarGuide:
    """Tokens that the grammar leaves no choice about are appended at once, and take no step."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher.deep_copy()

    def allowed(self) -> bytes:
        return bytes(self._matcher.compute_bitmask())

    def follow(self, sequence: Sequence) -> None:
        matcher, is_start = self._matcher, not sequence.output
        if not is_start:
            matcher.consume_token(sequence.output[-1])
        # At the start one token is left to sample, so that every sequence passes through a step.
        room = max(0, sequence.max_tokens - len(sequence.output) - is_start)
        forced = [] if matcher.is_stopped() else matcher.compute_ff_tokens()[:room]
        matcher.consume_tokens(forced)
        sequence.output += forced
        if sequence.logprobs is not None:
            sequence.logprobs += [0.0] * len(forced)
        if is_start:
            return
        if matcher.is_error():
            sequence.finish_reason = "stuck"
        elif matcher.is_stopped():
            sequence.finish_reason = "stop"
        elif len(sequence.output) >= sequence.max_tokens:
            sequence.finish_reason = "length"
