"""What a process has learnt about one host: how fast it may be asked, and whether it is dead.

A host is *failing* after several URLs in a row have failed at their first try, with no answer in
between. It then gets one request at a time, with growing pauses. If those fail too, it is *dead*:
the URLs that wait for it fail. Later URLs bring it one *probe*, a request that belongs to no row
and that they wait for only briefly. After a probe that hung or was told to slow down, the host
rests, and its URLs fail without one. Any answer ends all this.
"""

import math
import re

from mmbatch.jobs.scan.fetch.outcomes import UnreachableError
from mmbatch.jobs.spec.input_settings import FetchSettings

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 32.0
FAILING_URLS = 8
ERROR_STATUS_WEIGHT = 1 / 8  # a host that says 500 is there, and the fault may be the URL's
MORE_TRIES_IF_THROTTLED = 2
PROBE_WAIT_SECONDS = 2.0
REST_TIMES_PROBE = 4  # so that probes which hang take a fifth of one connection at most
THROTTLED_REST_SECONDS = 5.0
SPEED_UP_SECONDS = 1.0

_HOST = re.compile(r"([^:/]*)://(?:[^/?#]*@)?([^/?#]*)")


def host_of(url: str) -> str:
    """The protocol with the host and port, or with the bucket. A chain's is its last link's."""
    match = _HOST.match(url)
    if not match or not match[1].lower().startswith("http"):
        match = _HOST.match(url.rpartition("::")[2]) or match
    if not match:
        return ""
    return f"{match[1]}://{match[2]}".lower()


def pause_after(failures: int) -> float:
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), LONGEST_PAUSE_SECONDS)


class Host:
    """All times are of `time.monotonic`. Its user serialises access between threads."""

    def __init__(self, settings: FetchSettings) -> None:
        self.active = 0  # requests under way
        self.paused_until = -math.inf
        self.last_cause = ""
        self._settings = settings
        self._throttled_limit = math.inf
        self._slowed_at = -math.inf
        self._speed_up_at = math.inf
        self._answered_at = -math.inf
        self._failing_since = math.inf
        self._failed_urls = 0.0
        self._failed_tries = 0  # since it is failing
        self._paused_seconds = 0.0  # since its last answer
        self._dead_from = math.inf
        self._dead_until = math.inf

    @property
    def is_failing(self) -> bool:
        return self._failing_since < math.inf

    @property
    def needs_probe(self) -> bool:
        """Whether it has been taken for dead, and has not answered since."""
        return self._dead_from < math.inf

    @property
    def limit(self) -> float:
        """How many requests it can take at once, as far as it has shown."""
        return 1 if self.is_failing else self._throttled_limit

    def is_dead(self, now: float) -> bool:
        return self._dead_from <= now <= self._dead_until

    def note_probe(self, now: float) -> None:
        self._dead_from = now + PROBE_WAIT_SECONDS
        self._dead_until = math.inf

    def note_answer(self, now: float) -> None:
        """A 404 is an answer too."""
        self._answered_at = now
        self._failing_since = math.inf
        self._failed_urls = 0.0
        self._failed_tries = 0
        self._paused_seconds = 0.0
        self._dead_from = math.inf
        if now >= self._speed_up_at and self._throttled_limit < self._settings.connections:
            self._throttled_limit += max(1, self._throttled_limit // 4)
            self._speed_up_at = now + SPEED_UP_SECONDS

    def note_failure(
        self, error: UnreachableError, is_first_try: bool, began: float, now: float
    ) -> None:
        """The failed request still counts as active."""
        self.last_cause = str(error)
        if error.is_throttling:
            self._slow_down(error, began, now)
        if began >= self._failing_since:
            self._note_failed_try(error, began, now)
        elif is_first_try and began >= self._answered_at and not self.is_failing:
            is_error_status = error.status and not error.is_throttling
            self._failed_urls += ERROR_STATUS_WEIGHT if is_error_status else 1
            if self._failed_urls >= FAILING_URLS:
                self._failing_since = now
                self._pause(FIRST_PAUSE_SECONDS, now)

    def _slow_down(self, error: UnreachableError, began: float, now: float) -> None:
        if began >= self._slowed_at:  # requests that were refused together halve the limit once
            self._slowed_at = now
            self._throttled_limit = max(1, min(self._throttled_limit, self.active) // 2)
        seconds = FIRST_PAUSE_SECONDS
        if error.retry_after <= self._settings.total_seconds:  # no URL would wait for longer
            seconds = max(seconds, error.retry_after)
        self._pause(seconds, now)
        self._speed_up_at = self.paused_until + SPEED_UP_SECONDS
        if error.retry_after and self._paused_seconds > self._settings.total_seconds:
            self._give_up(seconds, now)

    def _note_failed_try(self, error: UnreachableError, began: float, now: float) -> None:
        self._failed_tries += 1
        tries = self._settings.retries
        if error.is_throttling:
            tries += MORE_TRIES_IF_THROTTLED
        if self._failed_tries < tries and not self.needs_probe:
            self._pause(pause_after(self._failed_tries + 1), now)
        elif error.is_throttling:
            self._give_up(max(THROTTLED_REST_SECONDS, error.retry_after), now)
        elif self.needs_probe and now - began > PROBE_WAIT_SECONDS:
            self._give_up(REST_TIMES_PROBE * (now - began), now)
        else:  # a stretch of bad URLs looks the same, and the next ones may be good
            self._give_up(0, now)

    def _give_up(self, rest_seconds: float, now: float) -> None:
        self._failing_since = min(self._failing_since, now)
        self._dead_from = now
        self._dead_until = max(now + rest_seconds, self.paused_until)

    def _pause(self, seconds: float, now: float) -> None:
        until = max(self.paused_until, now + seconds)
        self._paused_seconds += until - max(self.paused_until, now)
        self.paused_until = until
