"""Where the stages run. Calls name their method, so that the driver never imports torch."""

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from mmbatch.pipeline.protocol import Setup

DECODE, MODEL = "decode", "model"
"""The two roles, which are also the names of their Dask resources."""


class Member(NamedTuple):
    """A worker in one role."""

    role: str
    name: str
    address: str = ""
    number: int = 0  # among its host's workers in this role; it picks a replica's GPU


class WorkerLost(Exception):
    """A call will never return, because a worker that it needs is gone."""


class Pending(Protocol):
    def result(self) -> Any: ...


class Workers(Protocol):
    """An argument may be an earlier call's `Pending`, whose result then bypasses the driver."""

    def members(self, role: str) -> list[Member]: ...

    def begin(self, replicas: int, preparers: int) -> None:
        """The job has been accepted. A cluster of our own now grows to this size."""

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending: ...

    def on_replica(self, setup: Setup, replica: Member, method: str, *args: Any) -> Pending: ...

    def poll(self) -> None:
        """Notice who has come and gone."""

    def interrupt(self) -> None:
        """Make every call that is waited for end soon."""

    def close(self) -> None: ...


def build_stage(setup: Setup, member: Member) -> Any:
    if member.role == DECODE:
        from mmbatch.pipeline.media.isolated import DECODER

        DECODER.start()  # it comes up during the imports below
        from mmbatch.pipeline.stages.prepare import PrepareStage

        return PrepareStage(setup)
    from mmbatch.pipeline.stages.replica import Replica

    return Replica(setup, member.number)


class InlineWorkers:
    """Every stage in this process, one call at a time, with no cluster."""

    def __init__(self) -> None:
        self._stages: dict[Member, Any] = {}

    def members(self, role: str) -> list[Member]:
        return [Member(role, role)]

    def begin(self, replicas: int, preparers: int) -> None:
        """There is one of each, built on its first call."""

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending:
        return self.on_replica(setup, self.members(DECODE)[0], method, *args)

    def on_replica(self, setup: Setup, replica: Member, method: str, *args: Any) -> Pending:
        if replica not in self._stages:
            self._stages[replica] = build_stage(setup, replica)
        values = (one.result() if isinstance(one, Future) else one for one in args)
        future: Future[Any] = Future()
        future.set_result(getattr(self._stages[replica], method)(*values))
        return future

    def poll(self) -> None:
        """Nobody comes or goes."""

    def interrupt(self) -> None:
        """A call in progress runs to its end."""

    def close(self) -> None:
        while self._stages:
            self._stages.popitem()[1].close()
