"""Fetches one HTTP or HTTPS URL: bounded in time, retried, and from public addresses only."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Retry, Url, make_headers, parse_url

from mmbatch.jobs.scan.fetch.addresses import public_addresses
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError

MOST_REDIRECTS = 10
TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 32.0
PIECE_BYTES = 1 << 20

Result = TypeVar("Result")
Receive = Callable[[Iterator[bytes], int | None], Result]
"""Takes a response's pieces and its stated size. It is called anew on each try."""


class _TransientError(Exception):
    """A failure that another try may not have."""

    def __init__(self, cause: str, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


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


class HttpClient:
    """Errors name a URL's host alone, since its user, path and query may all hold secrets."""

    def __init__(self, settings: FetchSettings) -> None:
        self._settings = settings
        self._closed = threading.Event()
        self._headers = {"User-Agent": f"mmbatch/{version('mmbatch')}"}
        pool_sizes: dict[str, Any] = {"num_pools": settings.connections, "maxsize": 8}
        self._direct = urllib3.PoolManager(**pool_sizes)
        if not settings.allow_private:
            self._direct.pool_classes_by_scheme = {"http": _PublicPool, "https": _PublicSecurePool}
        self._proxies: dict[str, urllib3.PoolManager] = {}
        for scheme, url in getproxies().items():
            if scheme in ("http", "https") and not url.startswith("socks"):
                self._proxies[scheme] = _proxy_manager(url, pool_sizes)

    def fetch(self, url: str, receive: Receive[Result]) -> Result:
        # Not urllib3's Retry: it repeats no body that is cut short, and knows no deadline.
        deadline = time.monotonic() + self._settings.total_seconds
        backoff = FIRST_PAUSE_SECONDS
        tries = 0
        while True:
            tries += 1
            try:
                return self._follow_redirects(url, receive, deadline)
            except _TransientError as error:
                if tries > self._settings.retries:
                    raise RowError(f"{error}; tries: {tries} (fetch.retries)") from None
                pause = max(error.retry_after, backoff)
                if time.monotonic() + pause > deadline or self._closed.wait(pause):
                    raise RowError(
                        f"{error}, and waiting {pause:g} s would pass fetch.total_seconds"
                    ) from None
            backoff = min(2 * backoff, LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        self._closed.set()
        for manager in (self._direct, *self._proxies.values()):
            manager.clear()

    def _follow_redirects(self, url: str, receive: Receive[Result], deadline: float) -> Result:
        # Not urllib3's redirects: they read each body to its end, and keep the first hop's proxy.
        for _ in range(MOST_REDIRECTS + 1):
            target = _parse(url)
            host = str(target.host)
            try:
                with self._get(target) as response:
                    location = response.get_redirect_location()
                    if not location:
                        _check_status(response, host)
                        return receive(self._pieces(response, deadline), response.length_remaining)
                url = urljoin(url, location)
            except RowError:
                raise
            except (exceptions.HTTPError, OSError, ValueError) as error:
                raise self._explain(error, host) from None
        raise RowError(f"the URL redirects more than {MOST_REDIRECTS} times")

    @contextmanager
    def _get(self, target: Url) -> Iterator[BaseHTTPResponse]:
        response = self._manager_for(target).request(
            "GET",
            target._replace(auth=None, fragment=None).url,
            headers=self._headers | make_headers(basic_auth=_credentials(target)),
            timeout=self._settings.timeout_seconds,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        try:
            yield response
        finally:
            response.close()
            response.release_conn()

    def _manager_for(self, target: Url) -> urllib3.PoolManager:
        """Direct connections check their own address. For a proxy, the host is checked here."""
        host = str(target.host)
        if target.scheme not in self._proxies or proxy_bypass(host):
            return self._direct
        if not self._settings.allow_private:
            with suppress(socket.gaierror):  # behind a proxy, only it may know the name
                public_addresses(host)
        return self._proxies[target.scheme]

    def _pieces(self, response: BaseHTTPResponse, deadline: float) -> Iterator[bytes]:
        while piece := response.read1(PIECE_BYTES, decode_content=True):
            if time.monotonic() > deadline or self._closed.is_set():
                raise RowError(too_slow(self._settings))
            yield piece

    def _explain(self, error: BaseException, host: str) -> RowError | _TransientError:
        """In words of our own, because urllib3's repeat the URL."""
        causes = [error, error.__cause__, *error.args]
        for cause in causes:
            if isinstance(cause, socket.gaierror):
                message = f"the host {host} can't be found"
                if cause.errno == socket.EAI_AGAIN:
                    return _TransientError(message)
                return RowError(message)
        if isinstance(error, exceptions.SSLError):
            reason = getattr(error.args[0], "verify_message", "the handshake failed")
            return RowError(f"no secure connection to {host}: {reason}")
        if isinstance(error, exceptions.DecodeError | ValueError):
            return RowError(f"the URL on {host}, or its reply, is malformed")
        if any(isinstance(cause, exceptions.ReadTimeoutError | TimeoutError) for cause in causes):
            seconds = self._settings.timeout_seconds
            return _TransientError(
                f"{host} timed out: silent for fetch.timeout_seconds ({seconds:g})"
            )
        reason = "the reply was cut short"
        for cause in causes:
            if isinstance(cause, OSError):
                reason = cause.strerror or reason
                break
        return _TransientError(f"the connection to {host} failed: {reason}")


def too_slow(settings: FetchSettings) -> str:
    return f"the download took over fetch.total_seconds ({settings.total_seconds:g})"


def _proxy_manager(url: str, pool_sizes: dict[str, Any]) -> urllib3.PoolManager:
    if "://" not in url:
        url = f"http://{url}"
    headers = make_headers(proxy_basic_auth=_credentials(parse_url(url)))
    return urllib3.ProxyManager(url, proxy_headers=headers, **pool_sizes)


def _credentials(url: Url) -> str | None:
    """The URL's USER:PASSWORD."""
    if url.auth is None:
        return None
    return unquote(url.auth)


def _parse(url: str) -> Url:
    with suppress(ValueError):
        target = parse_url(url)
        if target.scheme in ("http", "https") and target.host:
            return target
    raise RowError("the URL, or one that it redirects to, is not a valid HTTP or HTTPS URL")


def _check_status(response: BaseHTTPResponse, host: str) -> None:
    if response.status == 200:
        return
    cause = f"{host} answered with HTTP status {response.status}"
    if response.status not in TRANSIENT_STATUSES:
        raise RowError(cause)
    try:
        retry_after = Retry().get_retry_after(response) or 0.0
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        retry_after = 0.0
    raise _TransientError(cause, retry_after)
