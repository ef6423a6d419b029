"""Decodes in a child process, so that a file which crashes or hangs a decoder fails alone."""

import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.inputs.spool import gathered
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.excerpts.search import Search, findings
from mmbatch.pipeline.settings import Decoding, ImageSettings, Limits, VideoSettings

_QUOTED_BYTES = re.compile("\\bb['\"].*['\"]")  # decoders quote what they could not read
logger = logging.getLogger("mmbatch")


class IsolatedDecoder:
    """The child imports no torch, so replacing it takes a fraction of a second.

    It decodes one item at a time. Whatever goes wrong with an item is a `RowError`.
    A recording comes in pieces, and a long one is returned as a `Spool`.
    """

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> subprocess.Popen[bytes]:
        if self._is_closed:
            raise CancelledError
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        return self._child

    def decode(self, modality: str, content: Content, decoding: Decoding) -> Any:
        return self._ask(modality, content, decoding)

    def find(self, search: Search, content: Content, limits: Limits) -> list[Any]:
        """`limits.decode_seconds` holds for each step of a long search, and not for all of it."""
        return list(self._ask(search, content, Decoding(ImageSettings(), VideoSettings(), limits)))

    def close(self) -> None:
        """A thread that waits for the child raises CancelledError."""
        self._is_closed = True
        if self._child:
            self._child.kill()
            with self._lock:
                self._end(self._child)

    def _ask(self, wanted: str | Search, content: Content, decoding: Decoding) -> Any:
        limits = decoding.limits
        with self._lock:
            for _ in range(2):  # the first death may not be this file's doing
                child = self.start()
                try:
                    return _exchange(child, wanted, content, decoding)
                except _Refused as refusal:
                    raise RowError(str(refusal)) from None
                except _ChildLost:
                    status = self._end(child)
                    if status == -signal.SIGALRM:
                        raise RowError(
                            f"it took over limits.decode_seconds ({limits.decode_seconds:g})"
                        ) from None
                except BaseException:  # its late reply must not be taken for the next file's
                    self._end(child)
                    raise
        raise RowError(f"the file crashed the decoder (status {status})")

    @staticmethod
    def _end(child: subprocess.Popen[bytes]) -> int:
        child.kill()
        with suppress(OSError), child:  # leaving it closes the pipes
            pass
        return child.wait()


class _Refused(Exception):
    """The child has said why the item can't be decoded, and waits for the next."""


class _ChildLost(Exception):
    pass


def _exchange(
    child: subprocess.Popen[bytes], wanted: str | Search, content: Content, decoding: Decoding
) -> Any:
    replies = _replies(child, wanted, content, decoding)
    if isinstance(wanted, Search):
        return [found for some in replies for found in some]
    if wanted == "audio":
        return gathered(replies)
    (media,) = replies
    return media


def _replies(
    child: subprocess.Popen[bytes], wanted: str | Search, content: Content, decoding: Decoding
) -> Iterator[Any]:
    """Yields the media of the modality that is `wanted`, its pieces, or what a search finds."""
    assert child.stdin and child.stdout
    try:
        pickle.dump((wanted, content, decoding), child.stdin, protocol=5)
        child.stdin.flush()
        while True:
            kind, value = pickle.load(child.stdout)
            if kind == "end":
                return
            if kind == "error":
                raise _Refused(value)
            if kind == "warning":
                name = content if isinstance(content, Path) else f"A cell of {len(content)} bytes"
                logger.warning("%s: %s", name, value)
            else:
                yield value
    except (OSError, EOFError, pickle.UnpicklingError):
        raise _ChildLost from None


class _Replies(logging.Handler):
    """The child's end of the pipe. Warnings go through it too, so that they name their file."""

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe

    def send(self, kind: str, value: Any = None) -> None:
        pickle.dump((kind, value), self._pipe, protocol=5)
        self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warning", record.getMessage())


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve() -> None:
    """The child's whole life."""
    threading.Thread(target=_exit_with, args=[int(sys.argv[1])], daemon=True).start()
    replies = _Replies(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a codec prints must not get into the replies
    logger.addHandler(replies)
    from mmbatch.pipeline.media.decode import decode
    from mmbatch.pipeline.media.sound.stretches import stream_wanted

    def answer(wanted: str | Search, content: Content, decoding: Decoding) -> None:
        # With no handler the alarm ends the process, even inside a codec that never returns.
        signal.setitimer(signal.ITIMER_REAL, decoding.limits.decode_seconds)
        ending: tuple[str, str | None] = ("end", None)
        try:
            if isinstance(wanted, Search):
                for found in findings(wanted, content, decoding.limits):
                    signal.setitimer(signal.ITIMER_REAL, decoding.limits.decode_seconds)
                    if found:
                        replies.send("media", found)
            elif wanted == "audio":
                for samples in stream_wanted(content, decoding):
                    replies.send("media", samples)
            else:
                replies.send("media", decode(wanted, content, decoding))
        except Exception as error:  # decoders raise all kinds of errors on bad bytes
            ending = ("error", _QUOTED_BYTES.sub("...", cause_of(error)))
        signal.setitimer(signal.ITIMER_REAL, 0)
        replies.send(*ending)

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            answer(*pickle.load(sys.stdin.buffer))
    os._exit(0)


DECODER = IsolatedDecoder()
"""One for the process, kept between runs."""

if __name__ == "__main__":
    _serve()
