"""Where the stages run. Calls name their method, so that the driver never imports torch."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from mmbatch.pipeline.messages import Setup


class Pending(Protocol):
    def result(self) -> Any: ...


class Workers(Protocol):
    """An argument may be an earlier call's `Pending`, whose result then bypasses the driver."""

    @property
    def preparer_count(self) -> int: ...

    def grow(self, replicas: int, preparers: int) -> None: ...

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending: ...

    def on_replica(self, setup: Setup, index: int, method: str, *args: Any) -> Pending: ...

    def check(self) -> None:
        """Raise `RunError` if work can't go on."""

    def interrupt(self) -> None:
        """Make every call that is waited for end soon."""

    def close(self) -> None: ...


def build_stage(setup: Setup, replica: int | None) -> Any:
    """Replica number `replica`, or else a preparer."""
    if replica is None:
        from mmbatch.pipeline.prepare import Preparer

        return Preparer(setup)
    from mmbatch.pipeline.replica import Replica

    return Replica(setup, replica)


class InlineWorkers:
    """Every stage in this process, one call at a time, with no cluster."""

    preparer_count = 1

    def __init__(self) -> None:
        self._stages: dict[int | None, Any] = {}

    def grow(self, replicas: int, preparers: int) -> None:
        """Stages are built on their first call."""

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending:
        return self._call(setup, None, method, args)

    def on_replica(self, setup: Setup, index: int, method: str, *args: Any) -> Pending:
        return self._call(setup, index, method, args)

    def check(self) -> None:
        """No process here can die alone."""

    def interrupt(self) -> None:
        """A call in progress runs to its end."""

    def close(self) -> None:
        for replica, stage in self._stages.items():
            if replica is not None:
                stage.close()
        self._stages.clear()

    def _call(
        self, setup: Setup, replica: int | None, method: str, args: tuple[Any, ...]
    ) -> Pending:
        if replica not in self._stages:
            self._stages[replica] = build_stage(setup, replica)
        action: Callable[..., Any] = getattr(self._stages[replica], method)
        future: Future[Any] = Future()
        future.set_result(action(*(a.result() if isinstance(a, Future) else a for a in args)))
        return future
