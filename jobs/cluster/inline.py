"""`scheduler: inline`: every stage in the driver's process, one call at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from mmbatch.jobs.cluster.workers import (
    DECODE,
    MODEL,
    Pending,
    Result,
    Role,
    Stage,
    Worker,
    build_stage,
    free_closed_stages,
)
from mmbatch.pipeline.protocol import Setup


@dataclass(frozen=True)
class _Done(Generic[Result]):
    worker: Worker
    value: Result

    def result(self) -> Result:
        return self.value


class InlineCluster:
    def __init__(self) -> None:
        self._stages: dict[Worker, Stage] = {}
        self._model_number = 0

    def workers(self, role: Role) -> list[Worker]:
        return [Worker(role, name=role)]

    def begin(self, replicas: int, decode_workers: int) -> None:
        """There is one of each, built on its first call."""

    def room_for_decoders(self, *, model_is_idle: bool = False) -> int:
        return 0

    def submit(
        self,
        setup: Setup,
        worker: Worker | None,
        function: Callable[..., Result],
        *args: Any,
        **kwargs: Any,
    ) -> Pending[Result]:
        worker = worker or self.workers(DECODE)[0]
        if setup.model_number != self._model_number and self._stages:
            had_model = any(one.role == MODEL for one in self._stages)
            self.close()
            if had_model:
                free_closed_stages()
        self._model_number = setup.model_number
        if worker not in self._stages:
            self._stages[worker] = build_stage(setup, worker)
        return _Done(worker, function(self._stages[worker], *args, **kwargs))

    def submit_after(
        self, setup: Setup, worker: Worker, function: Callable[..., Result], earlier: Pending[Any]
    ) -> Pending[Result]:
        return self.submit(setup, worker, function, earlier.result())

    def choose_decoder(self, setup: Setup, host: str | None) -> Worker:
        return self.workers(DECODE)[0]

    def submit_beside(
        self, worker: Worker, function: Callable[..., Result], *args: Any, **kwargs: Any
    ) -> Pending[Result]:
        return _Done(worker, function(*args, **kwargs))

    def poll(self) -> None:
        """Nobody comes or goes."""

    def interrupt(self) -> None:
        """A call in progress runs to its end."""

    def close(self) -> None:
        while self._stages:
            _, stage = self._stages.popitem()
            stage.close()
