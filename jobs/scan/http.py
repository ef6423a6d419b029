"""Fetches one HTTP or HTTPS URL: bounded in time, retried, and from public addresses only."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Retry, Url, make_headers, parse_url

from mmbatch.jobs.scan.addresses import public_addresses
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError

MOST_REDIRECTS = 10
PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
FIRST_PAUSE_SECONDS = 0.5
PIECE_BYTES = 1 << 20

Receive = Callable[[Iterator[bytes], int | None], Any]
"""Takes a reply's pieces and its stated size. It is called anew on each try."""


class _Passing(Exception):
    """A failure that another try may not have."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class _PublicConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """Connects to the very addresses that were checked: a second look-up could give others."""
        *others, last = public_addresses(self.host)
        for address in others:
            with suppress(OSError):
                return self._connect_to(address)
        return self._connect_to(last)

    def _connect_to(self, address: str) -> socket.socket:
        return urllib3.util.connection.create_connection(
            (address, self.port), self.timeout, socket_options=self.socket_options
        )


class _PublicSecureConnection(_PublicConnection, HTTPSConnection):
    pass


class _PublicPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PublicConnection


class _PublicSecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _PublicSecureConnection


class Web:
    """Errors name a URL's host alone, since its user, path and query may all hold secrets."""

    def __init__(self, settings: FetchSettings) -> None:
        self._settings, self._closed = settings, threading.Event()
        self._headers = {"User-Agent": f"mmbatch/{version('mmbatch')}"}
        sizes: dict[str, Any] = {"num_pools": settings.connections, "maxsize": 8}
        self._direct = urllib3.PoolManager(**sizes)
        if not settings.allow_private:
            self._direct.pool_classes_by_scheme = {"http": _PublicPool, "https": _PublicSecurePool}
        self._proxies = {
            scheme: _proxy(url if "://" in url else f"http://{url}", sizes)
            for scheme, url in getproxies().items()
            if scheme in ("http", "https") and not url.startswith("socks")
        }

    def fetch(self, url: str, receive: Receive) -> Any:
        settings, tries = self._settings, 0
        deadline = time.monotonic() + settings.total_seconds
        while True:
            try:
                return self._follow(url, receive, deadline)
            except _Passing as failure:
                pause = max(failure.pause, FIRST_PAUSE_SECONDS * 2 ** min(tries, 6))
                if (tries := tries + 1) > settings.retries:
                    raise RowError(f"{failure}; tries: {tries} (fetch.retries)") from None
                if time.monotonic() + pause > deadline or self._closed.wait(pause):
                    raise RowError(
                        f"{failure}, and waiting {pause:g} s would pass fetch.total_seconds"
                    ) from None

    def close(self) -> None:
        self._closed.set()
        for manager in (self._direct, *self._proxies.values()):
            manager.clear()

    def _follow(self, url: str, receive: Receive, deadline: float) -> Any:
        for _ in range(MOST_REDIRECTS + 1):
            target = _parsed(url)
            try:
                reply = self._get(target)
                try:
                    if not (location := reply.get_redirect_location()):
                        _check_status(reply, str(target.host))
                        return receive(self._pieces(reply, deadline), reply.length_remaining)
                finally:
                    reply.close()
                    reply.release_conn()
                url = urljoin(url, str(location))
            except RowError:
                raise
            except (exceptions.HTTPError, OSError, ValueError) as error:
                raise self._explained(error, str(target.host)) from None
        raise RowError(f"the URL redirects more than {MOST_REDIRECTS} times")

    def _get(self, target: Url) -> Any:
        manager, host = self._direct, str(target.host)
        if target.scheme in self._proxies and not proxy_bypass(host):
            manager = self._proxies[target.scheme]
            if not self._settings.allow_private:
                with suppress(socket.gaierror):  # behind a proxy, only it may know the name
                    public_addresses(host)
        return manager.request(
            "GET",
            target._replace(auth=None, fragment=None).url,
            headers=self._headers | make_headers(basic_auth=target.auth and unquote(target.auth)),
            timeout=self._settings.timeout_seconds,
            retries=False,
            redirect=False,
            preload_content=False,
        )

    def _pieces(self, reply: Any, deadline: float) -> Iterator[bytes]:
        while piece := reply.read1(PIECE_BYTES, decode_content=True):
            if time.monotonic() > deadline or self._closed.is_set():
                raise RowError(too_slow(self._settings))
            yield piece

    def _explained(self, error: BaseException, host: str) -> Exception:
        causes = [error, error.__cause__, *error.args]
        if lookup := next((one for one in causes if isinstance(one, socket.gaierror)), None):
            kind = _Passing if lookup.errno == socket.EAI_AGAIN else RowError
            return kind(f"the host {host} can't be found")
        if isinstance(error, exceptions.SSLError):
            reason = getattr(error.args[0], "verify_message", "the handshake failed")
            return RowError(f"no secure connection to {host}: {reason}")
        if isinstance(error, exceptions.DecodeError | ValueError):
            return RowError(f"the URL on {host}, or its reply, is malformed")
        timeouts = exceptions.ReadTimeoutError | TimeoutError
        if any(isinstance(one, timeouts) for one in causes):
            seconds = self._settings.timeout_seconds
            return _Passing(f"{host} timed out: silent for fetch.timeout_seconds ({seconds:g})")
        reason = next((one.strerror for one in causes if isinstance(one, OSError)), None)
        return _Passing(f"the connection to {host} failed: {reason or 'the reply was cut short'}")


def too_slow(settings: FetchSettings) -> str:
    return f"the download took over fetch.total_seconds ({settings.total_seconds:g})"


def _proxy(url: str, sizes: dict[str, Any]) -> urllib3.PoolManager:
    user = parse_url(url).auth
    headers = make_headers(proxy_basic_auth=user and unquote(user))
    return urllib3.ProxyManager(url, proxy_headers=headers, **sizes)


def _parsed(url: str) -> Url:
    with suppress(ValueError):
        target = parse_url(url)
        if target.scheme in ("http", "https") and target.host:
            return target
    raise RowError("the URL, or one that it redirects to, is not a valid HTTP or HTTPS URL")


def _check_status(reply: Any, host: str) -> None:
    if reply.status == 200:
        return
    cause, pause = f"{host} answered with HTTP status {reply.status}", 0.0
    if reply.status not in PASSING_STATUSES:
        raise RowError(cause)
    with suppress(exceptions.InvalidHeader, ValueError, OverflowError):
        pause = Retry().get_retry_after(reply) or 0.0
    raise _Passing(cause, pause)
