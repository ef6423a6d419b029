"""Keeps what was worked out for a whole file, since its next stretch will need it again."""

from collections.abc import Callable
from typing import Generic, TypeVar

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, state_of

Fact = TypeVar("Fact")


class LastFile(Generic[Fact]):
    """It holds one fact, or the reason why there is none. One thread uses it."""

    def __init__(self) -> None:
        self._key: object = None
        self._fact: Fact | None = None
        self._cause = ""

    def get(self, content: Content, settings: object, work_out: Callable[[], Fact]) -> Fact:
        """`settings` are all that the fact depends on, beside the content."""
        key = (content if isinstance(content, bytes) else state_of(content), settings)
        if key != self._key:
            self.clear()
            try:
                self._fact = work_out()
            except RowError as error:
                self._cause = str(error)
            self._key = key
        if self._fact is None:
            raise RowError(self._cause)
        return self._fact

    def clear(self) -> None:
        self._key = self._fact = None
