"""The ways to change an output's files, each of which first makes sure of the lock."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.lock import Lock
from mmbatch.jobs.output.names import OWN, random_name, tagged
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.models.errors import RunError

Writer = Callable[[BinaryIO], object]


class LockedFiles(OutputFiles, ABC):
    """Files are named from the folder. Each appears whole, or not at all."""

    _lock: Lock

    def new_name(self, ending: str) -> str:
        return random_name(self.shard, ending)

    def fixed_name(self, stem: str, ending: str = "") -> str:
        """For a file in `OWN` of which each shard has one."""
        return f"{OWN}/{tagged(stem, self.shard, ending)}"

    def replace(self, name: str, write: Writer) -> None:
        """Whoever opens the file gets either its old content, if it had any, or its new one."""
        with self._writing():
            self._commit(name, write)

    def write_bytes(self, name: str, content: bytes) -> None:
        self.replace(name, lambda stream: stream.write(content))

    def publish(self, staged: str, name: str) -> None:
        with self._writing():
            self._move(staged, name)

    def remove(self, name: str) -> None:
        with self._writing():
            self._remove(name)

    def remove_all(self, names: Iterable[str]) -> None:
        """For files that a sibling may be removing too."""
        for name in names:
            with self.failing_clearly(), suppress(FileNotFoundError):
                self._remove(name)

    def is_alive(self, sibling: Shard) -> bool:
        with self.failing_clearly("read"):
            return self._lock.is_alive(sibling)

    @contextmanager
    def turn(self, *names: str) -> Iterator[None]:
        """No sibling has a turn of one of these names meanwhile."""
        with self.failing_clearly(), ExitStack() as turns:
            if self.shard != WHOLE:
                self.confirm_lock()
                for name in sorted(names):
                    turns.enter_context(self._lock.turn(name))
            yield

    def confirm_lock(self) -> None:
        with self.failing_clearly():
            if not self._lock.is_ours():
                raise RunError(
                    f"This run has lost its lock on {self.shown}, and writes no more to it. The "
                    "folder or its lock was deleted or moved, or another run has taken over."
                )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self.failing_clearly():
            try:
                yield
            except FileNotFoundError:
                self.confirm_lock()  # the likely cause, and the one to name
                raise

    def _remove(self, name: str) -> None:
        self.confirm_lock()
        self._filesystem.rm_file(f"{self._root}/{name}")

    @abstractmethod
    def _commit(self, name: str, write: Writer) -> None: ...

    @abstractmethod
    def _move(self, name: str, target: str) -> None: ...
