"""How fast a count has grown of late, and so how long the rest will take."""

from collections import deque

WINDOW_SECONDS = 600.0
SAMPLE_SECONDS = 5.0


class RecentRate:
    """Only the last minutes count, since a long job gains and loses workers."""

    def __init__(self, now: float, count: int) -> None:
        self._samples = deque([(now, count)])

    def per_second(self, now: float, count: int) -> float | None:
        """None until the count has grown."""
        samples = self._samples
        if now - samples[-1][0] >= SAMPLE_SECONDS:
            samples.append((now, count))
            while now - samples[1][0] >= WINDOW_SECONDS:
                samples.popleft()
        then, count_then = samples[0]
        if count <= count_then or now <= then:
            return None
        return (count - count_then) / (now - then)
