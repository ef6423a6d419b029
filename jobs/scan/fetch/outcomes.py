"""How one try at a URL can end, and how all its tries can."""

from collections.abc import Iterator
from typing import NamedTuple

from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError
from mmbatch.pipeline.settings import Limits

PIECE_BYTES = 1 << 20


class Body(NamedTuple):
    """Content that is ready to be read."""

    pieces: Iterator[bytes]
    stated_size: int | None
    stamp: str | None


class Redirect(NamedTuple):
    url: str


class UnreachableError(Exception):
    """A failure that says nothing about the content. A lasting one is a RowError."""

    def __init__(
        self,
        cause: str,
        *,
        may_retry: bool = True,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(cause)
        self.may_retry = may_retry
        self.status = status  # if the host answered
        self.retry_after = retry_after or 0.0
        self.is_throttling = status == 429 or (status == 503 and retry_after is not None)


class Failure(NamedTuple):
    cause: str
    is_lasting: bool


def is_passing(status: int) -> bool:
    """Whether an HTTP status is about the host's state, and not about the URL."""
    return status in (408, 425, 429) or 500 <= status < 600


def too_slow(settings: FetchSettings) -> UnreachableError:
    cause = f"the download took over fetch.total_seconds ({settings.total_seconds:g})"
    return UnreachableError(cause, may_retry=False)


def check_download_size(size: int, settings: FetchSettings, limits: Limits) -> None:
    if size == 0:
        raise RowError("the file is empty")
    if size > limits.bytes < settings.bytes:
        raise RowError(f"the download is over limits.bytes ({int(limits.bytes)})")
    if size > settings.bytes:
        raise RowError(f"the download is over fetch.bytes ({int(settings.bytes)})")
