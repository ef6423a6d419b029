"""Makes one HTTP or HTTPS request, on a kept connection and to public addresses only."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util import Retry, Url, make_headers, parse_url

from mmbatch.jobs.scan.fetch import validators
from mmbatch.jobs.scan.fetch.addresses import public_addresses
from mmbatch.jobs.scan.fetch.outcomes import (
    PIECE_BYTES,
    Body,
    Redirect,
    UnreachableError,
    is_passing,
)
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError

RETRIED_STATUSES = (408, 425, 429, 500, 502, 503, 504)
KEPT_HOSTS = 16  # idle connections count against the limit on open files
DRAINED_BYTES = 4096  # an unwanted body this short is read, which keeps its connection usable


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
        self._headers = {"User-Agent": f"mmbatch/{version('mmbatch')}"}
        pool_sizes: dict[str, Any] = {"num_pools": KEPT_HOSTS, "maxsize": settings.connections}
        self._direct = urllib3.PoolManager(**pool_sizes)
        if not settings.allow_private:
            self._direct.pool_classes_by_scheme = {"http": _PublicPool, "https": _PublicSecurePool}
        self._proxies: dict[str, urllib3.PoolManager] = {}
        for scheme, url in getproxies().items():
            if scheme in ("http", "https") and not url.startswith("socks"):
                self._proxies[scheme] = _proxy_manager(url, pool_sizes)

    @contextmanager
    def open(self, url: str, known: Seen | None) -> Iterator[Body | Seen | Redirect]:
        """Gives `known` back if the URL still holds that. Raises RowError or UnreachableError."""
        # Not urllib3's retries and redirects: they repeat no body that is cut short, keep the
        # first hop's proxy, and wait in a thread that other hosts could use.
        target = _parse(url)
        host = str(target.host)
        condition = validators.condition(known, url)
        try:
            if known and condition:
                with self._request("GET", target, condition) as response:
                    # A server may ignore the condition, and yet show that nothing has changed.
                    if validators.shows_same_version(known, url, response):
                        yield known
                        return
                    if response.status != 304:
                        yield _reply(url, host, response)
                        return
                if self._is_unchanged(known, url, target, response):
                    yield known
                    return
            with self._request("GET", target, {}) as response:
                yield _reply(url, host, response)
        except RowError:
            raise
        except (exceptions.HTTPError, OSError, ValueError) as error:
            raise self._explain(error, host) from None

    def close(self) -> None:
        for manager in (self._direct, *self._proxies.values()):
            manager.clear()

    def _is_unchanged(
        self, known: Seen, url: str, target: Url, not_modified: BaseHTTPResponse
    ) -> bool:
        """By date, 304 means only "no newer", which an older file in this one's place is too."""
        if validators.names_another_version(known, not_modified):
            return False
        if not validators.is_date(known):
            return True
        with self._request("HEAD", target, {}) as response:
            return response.status != 200 or validators.shows_same_version(known, url, response)

    @contextmanager
    def _request(
        self, method: str, target: Url, condition: dict[str, str]
    ) -> Iterator[BaseHTTPResponse]:
        response = self._manager_for(target).urlopen(
            method,
            target._replace(auth=None, fragment=None).url,
            headers=self._headers | condition | make_headers(basic_auth=_credentials(target)),
            timeout=self._settings.timeout_seconds,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        try:
            yield response
        finally:
            unread = response.length_remaining
            if unread == 0 or (unread and unread <= DRAINED_BYTES and not response.tell()):
                response.drain_conn()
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

    def _explain(self, error: BaseException, host: str) -> RowError | UnreachableError:
        """In words of our own, because urllib3's repeat the URL."""
        if isinstance(error, exceptions.ProxyError):
            error = error.original_error
            host = f"the proxy for {host}"
        causes = [error, error.__cause__, *error.args]
        for cause in causes:
            if isinstance(cause, socket.gaierror):
                may_retry = cause.errno == socket.EAI_AGAIN
                return UnreachableError(f"{host} can't be found by name", may_retry=may_retry)
        was_cut = any(isinstance(cause, ssl.SSLEOFError | ssl.SSLSyscallError) for cause in causes)
        if isinstance(error, exceptions.SSLError) and not was_cut:
            reason = getattr(error.args[0], "verify_message", "the handshake failed")
            return UnreachableError(f"no secure connection to {host}: {reason}", may_retry=False)
        if isinstance(error, exceptions.DecodeError | ValueError):
            return RowError(f"the URL on {host}, or its reply, is malformed")
        if any(isinstance(cause, exceptions.ReadTimeoutError | TimeoutError) for cause in causes):
            seconds = self._settings.timeout_seconds
            return UnreachableError(
                f"{host} timed out: silent for fetch.timeout_seconds ({seconds:g})"
            )
        reason = "the reply was cut short"
        for cause in causes:
            if isinstance(cause, OSError):
                reason = cause.strerror or reason
                break
        return UnreachableError(f"the connection to {host} failed: {reason}")


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def _reply(url: str, host: str, response: BaseHTTPResponse) -> Body | Redirect:
    location = response.get_redirect_location()
    if location:
        next_url = urljoin(url, location)
        _parse(next_url)  # a redirect must not lead to a file or an object store
        return Redirect(next_url)
    _check_status(response, host)
    return Body(_pieces(response), response.length_remaining, validators.stamp_of(url, response))


def _pieces(response: BaseHTTPResponse) -> Iterator[bytes]:
    while piece := response.read1(PIECE_BYTES, decode_content=True):
        yield piece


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
        if is_http(url) and target.host:
            return target
    raise RowError("the URL, or one that it redirects to, is not a valid HTTP or HTTPS URL")


def _check_status(response: BaseHTTPResponse, host: str) -> None:
    if response.status == 200:
        return
    cause = f"{host} answered with HTTP status {response.status}"
    if not is_passing(response.status):
        raise RowError(cause)
    try:
        retry_after = Retry().get_retry_after(response)
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        retry_after = None
    may_retry = response.status in RETRIED_STATUSES
    raise UnreachableError(
        cause, may_retry=may_retry, status=response.status, retry_after=retry_after
    )
