"""What a worker keeps for a run beside its stage, until that run ends."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


State = TypeVar("State", bound=_Closable)

_states: dict[str, Any] = {}
_lock = threading.Lock()


def kept_for_run(run_id: str, make: Callable[[], State]) -> State:
    with _lock:
        if run_id not in _states:
            _states[run_id] = make()
        state: State = _states[run_id]
        return state


def drop_state(run_id: str) -> None:
    with _lock:
        state = _states.pop(run_id, None)
    if state:
        state.close()
