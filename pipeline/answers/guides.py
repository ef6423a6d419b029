"""What watches a sequence token by token: stop strings, a schema's grammar, and loops."""

from collections.abc import Callable
from typing import Any

from mmbatch.pipeline.engine.sequence import Guide, Sequence

ECHO_TOKENS = 4  # a run of this many that the answer already has is an echo
ECHOES_PER_CHECK = 4


class StopGuide:
    """Ends a sequence once its text holds a stop string, or at a stop token."""

    def __init__(
        self, stops: list[str], stop_tokens: list[int], to_text: Callable[[list[int]], str]
    ) -> None:
        self._stops = stops
        self._stop_tokens = set(stop_tokens)
        self._to_text = to_text
        # No token is shorter than a byte, and the first of a slice may lose its leading space.
        self._tail_tokens = max((len(stop.encode()) for stop in stops), default=0) + 4

    def allowed(self) -> None:
        return None

    def follow(self, sequence: Sequence) -> None:
        tail = self._to_text(sequence.output[-self._tail_tokens :])
        is_at_stop_token = not self._stop_tokens.isdisjoint(sequence.output[-1:])
        if is_at_stop_token or any(stop in tail for stop in self._stops):
            sequence.finish_reason = "stop"


class LoopGuide:
    """Ends a sequence that loops, and otherwise leaves it to another guide, if it has one.

    Reading the text is slow, so that happens only while the tokens echo earlier ones.
    """

    def __init__(
        self,
        ends_in_loop: Callable[[list[int]], bool],
        new_guide: Callable[[], Guide] | None,
        first_timestamp_token: int | None = None,
    ) -> None:
        """Timestamps are passed over, since they go on rising in a loop."""
        self._first_timestamp = first_timestamp_token
        self._ends_in_loop = ends_in_loop
        self._guide = new_guide() if new_guide else None
        self._runs: set[tuple[int, ...]] = set()
        self._echoes = 0

    def allowed(self) -> bytes | None:
        return self._guide.allowed() if self._guide else None

    def follow(self, sequence: Sequence) -> None:
        if self._guide:
            self._guide.follow(sequence)
        output = sequence.output
        if self._first_timestamp and output:
            if output[-1] >= self._first_timestamp and sequence.finish_reason != "length":
                return
            output = [token for token in output if token < self._first_timestamp]
        run = tuple(output[-ECHO_TOKENS:])
        self._echoes = self._echoes + 1 if run in self._runs else 0
        self._runs.add(run)
        if not self._echoes or sequence.finish_reason not in (None, "length"):
            return
        is_due = self._echoes % ECHOES_PER_CHECK == 0 or sequence.finish_reason == "length"
        if is_due and self._ends_in_loop(output):
            sequence.finish_reason = "repetition"


class GrammarGuide:
    """Tokens that the grammar leaves no choice about are appended at once, and take no step."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher.deep_copy()

    def allowed(self) -> bytes:
        return bytes(self._matcher.compute_bitmask())

    def follow(self, sequence: Sequence) -> None:
        matcher = self._matcher
        room = sequence.max_tokens - len(sequence.output)
        if not sequence.output:
            # One token is left to sample, so that every sequence passes through a step.
            self._append_forced(sequence, room - 1)
            return
        matcher.consume_token(sequence.output[-1])
        self._append_forced(sequence, room)
        if matcher.is_error():
            sequence.finish_reason = "stuck"
        elif matcher.is_stopped():
            sequence.finish_reason = "stop"
        elif len(sequence.output) >= sequence.max_tokens:
            sequence.finish_reason = "length"

    def _append_forced(self, sequence: Sequence, room: int) -> None:
        forced = []
        if not self._matcher.is_stopped():
            forced = self._matcher.compute_ff_tokens()[: max(0, room)]
        self._matcher.consume_tokens(forced)
        sequence.output += forced
        if sequence.logprobs is not None:
            sequence.logprobs += [0.0] * len(forced)
