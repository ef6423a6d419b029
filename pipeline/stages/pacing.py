"""When the engine should finish a batch that is not full."""

import time

PAYBACK = 50  # so batches that are not full add about a fiftieth to a run's time
LEAST_WAIT_SECONDS = 30.0
MOST_WAIT_SECONDS = 600.0


class Pacing:
    """A step reads all the weights however few its rows, so rows wait for each other.

    They wait `PAYBACK` times as long as their steps would take, within two bounds. Commits play
    no part: they write the answers that are finished, and leave the others in the engine.
    """

    def __init__(self) -> None:
        self._waiting_since = time.perf_counter()
        self._step_seconds: float | None = None  # of the fastest step without a prefill
        self._most_tokens = 0  # that any request may generate
        self._longest_answer = 0

    def note_request(self, max_tokens: int) -> None:
        self._most_tokens = max(self._most_tokens, max_tokens)

    def note_decode_step(self, seconds: float) -> None:
        if self._step_seconds is None or seconds < self._step_seconds:
            self._step_seconds = seconds

    def note_answer(self, tokens: int) -> None:
        self._longest_answer = max(self._longest_answer, tokens)

    def start_waiting(self) -> None:
        self._waiting_since = time.perf_counter()

    @property
    def is_due(self) -> bool:
        steps = self._longest_answer or self._most_tokens
        batch_seconds = steps * (self._step_seconds or 0.0)
        waited = time.perf_counter() - self._waiting_since
        return waited >= min(max(PAYBACK * batch_seconds, LEAST_WAIT_SECONDS), MOST_WAIT_SECONDS)
