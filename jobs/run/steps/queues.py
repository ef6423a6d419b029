"""A request queue for each of the job's models. The models take turns."""

from collections import Counter
from collections.abc import Iterable, Sequence

from mmbatch.jobs.run.scanning.open_splits import OpenSplits
from mmbatch.pipeline.request import RequestHash
from mmbatch.pipeline.stages.ordering import RequestQueue, Unhashed

NewRequest = tuple[RequestHash, bytes, Unhashed]
"""With its hash and its seed."""


class Queues:
    """A split stays open while any of its requests is queued, or is held for later."""

    def __init__(self, model_count: int, splits: OpenSplits) -> None:
        self._splits = splits
        self._open: Counter[int] = Counter()
        self.by_model = [RequestQueue(self._open) for _ in range(model_count)]
        self.turn = 0  # the number of the model whose turn it is

    @property
    def current(self) -> RequestQueue:
        return self.by_model[self.turn]

    @property
    def waiting(self) -> int:
        return sum(queue.waiting for queue in self.by_model)

    @property
    def content_count(self) -> int:
        """Models mostly share their media."""
        return max(queue.content_count for queue in self.by_model)

    def model_with_work(self) -> int | None:
        for number in (self.turn, *range(len(self.by_model))):
            if self.by_model[number].has_more:
                return number
        return None

    def add(
        self, model: int, split: int, requests: Sequence[NewRequest], *, soon: bool = False
    ) -> None:
        """With `soon` they come next, if it is their model's turn."""
        if soon and model == self.turn:
            self.current.add_next(split, requests)
        elif requests:
            self.by_model[model].add(split, requests)

    def hold(self, split: int, count: int = 1) -> None:
        self._open[split] += count

    def let_go(self, splits: Iterable[int]) -> None:
        """Of one hold on each."""
        for split in splits:
            self._open[split] -= 1
            if not self._open[split]:
                del self._open[split]
                self._splits.finish([split])

    def done(self, requests: Iterable[RequestHash]) -> None:
        self._splits.finish(self.current.done(requests))

    def close(self) -> None:
        for queue in self.by_model:
            queue.close()
