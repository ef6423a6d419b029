"""Tries an answer again, at rising temperatures, for as long as it loops."""

from dataclasses import replace

from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.settings import RETRY_RISES


class Attempts:
    """`rules` and `seed` are those of the attempt that is due."""

    def __init__(self, rules: Rules, seed: bytes) -> None:
        self.rules = rules
        self.seed = seed
        self._temperatures = []
        if rules.retries:
            self._temperatures = [rules.sampling.temperature + rise for rise in RETRY_RISES]
        self._first: Sequence | None = None

    def settle(self, ended: Sequence) -> Sequence | None:
        """The sequence that counts, or None if another attempt is due.

        If all of them loop, the first counts, since it is the one that the job asked for.
        """
        if ended.finish_reason != "repetition" or ended.is_joined:
            return ended
        self._first = self._first or ended
        if not self._temperatures:
            return self._first
        temperature = self._temperatures.pop(0)
        sampling = self.rules.sampling.model_copy(update={"temperature": temperature})
        self.rules = replace(self.rules, sampling=sampling)
        self.seed = hash_fields(self.seed, ended.name)  # a greedy request has no seed of its own
        return None
