"""Decodes in a child process, so that a file which crashes or hangs a decoder fails alone."""

import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from mmbatch.models.errors import RowError, cause_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import Decoding

_QUOTED_BYTES = re.compile("\\bb['\"].*['\"]")  # decoders quote what they could not read


class IsolatedDecoder:
    """The child imports no torch, so replacing it takes a fraction of a second.

    It decodes one item at a time. Whatever goes wrong with an item is a `RowError`.
    """

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        return self._child

    def decode(self, modality: str, content: Content, decoding: Decoding) -> Any:
        limits = decoding.limits
        with self._lock:
            for _ in range(2):  # the first death may not be this file's doing
                child = self.start()
                try:
                    media, cause = _exchange(child, (modality, content, decoding))
                except (OSError, EOFError, pickle.UnpicklingError):
                    status = self._end(child)
                    if status == -signal.SIGALRM:
                        raise RowError(
                            f"it took over limits.decode_seconds ({limits.decode_seconds:g})"
                        ) from None
                    continue
                except BaseException:  # its late reply must not be taken for the next file's
                    self._end(child)
                    raise
                if cause:
                    raise RowError(cause)
                return media
        raise RowError(f"the file crashed the decoder (status {status})")

    @staticmethod
    def _end(child: subprocess.Popen[bytes]) -> int:
        child.kill()
        with suppress(OSError), child:  # leaving it closes the pipes
            pass
        return child.wait()


def _exchange(child: subprocess.Popen[bytes], arguments: object) -> tuple[Any, str | None]:
    """Sends the arguments of `decode`. The reply is the media, or else why there is none."""
    assert child.stdin and child.stdout
    pickle.dump(arguments, child.stdin, protocol=5)
    child.stdin.flush()
    media, cause = pickle.load(child.stdout)
    return media, cause


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve() -> None:
    """The child's whole life."""
    threading.Thread(target=_exit_with, args=[int(sys.argv[1])], daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a codec prints must not get into the replies
    from mmbatch.pipeline.media.decode import decode

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            modality, content, decoding = pickle.load(sys.stdin.buffer)
            # With no handler the alarm ends the process, even inside a codec that never returns.
            signal.setitimer(signal.ITIMER_REAL, decoding.limits.decode_seconds)
            try:
                reply: tuple[Any, str | None] = decode(modality, content, decoding), None
            except Exception as error:  # decoders raise all kinds of errors on bad bytes
                reply = None, _QUOTED_BYTES.sub("...", cause_of(error))
            signal.setitimer(signal.ITIMER_REAL, 0)
            pickle.dump(reply, replies, protocol=5)
            replies.flush()
            del reply, content  # an idle child holds no media
    os._exit(0)


DECODER = IsolatedDecoder()
"""One for the process, kept between runs."""

if __name__ == "__main__":
    _serve()
