"""Stamps a URL by its ETag or Last-Modified, and asks its server whether that stamp still holds.

A stamp is "HEADER SCOPE VALUE". A validator speaks only for the URL that sent it, and a redirect
may lead to another one tomorrow. So SCOPE is a hash of that last URL.
"""

import re
import time
from email.utils import mktime_tz, parsedate_tz

from blake3 import blake3
from urllib3 import BaseHTTPResponse

from mmbatch.jobs.scan.stamps import Seen

CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
ANY_URL = "*"
SETTLED_SECONDS = 2  # Date and Last-Modified are each rounded down to a second
_CHECKSUM = re.compile(r'"?[0-9a-fA-F]{32,}(-\d+)?"?')
_SENDABLE = re.compile(r"[ -~]{1,256}")


def stamp_of(url: str, response: BaseHTTPResponse) -> str | None:
    """None if the content could change and keep its validators."""
    etag = response.headers.get("ETag", "")
    last_modified = response.headers.get("Last-Modified", "")
    modified = _seconds(last_modified)
    is_fresh = False
    if modified is not None:
        now = _seconds(response.headers.get("Date", "")) or time.time()
        is_fresh = now - modified < SETTLED_SECONDS
    if _SENDABLE.fullmatch(etag):
        if _CHECKSUM.fullmatch(etag):  # it holds behind signed redirects, which differ each time
            return f"ETag {ANY_URL} {etag}"
        # Many servers make an ETag of the file's size and its time in seconds.
        if is_fresh and (_is_weak(etag) or f"{modified:x}" in etag or str(modified) in etag):
            return None
        return f"ETag {_scope(url)} {etag}"
    if modified is None or is_fresh or not _SENDABLE.fullmatch(last_modified):
        return None
    return f"Last-Modified {_scope(url)} {last_modified}"


def condition(known: Seen | None, url: str) -> dict[str, str]:
    """The header that asks this URL for its content only if that is no longer the known one."""
    if known is None or known.stamp is None:
        return {}
    header, scope, value = _fields(known)
    if scope != ANY_URL and scope != _scope(url):
        return {}
    return {CONDITIONS[header]: value}


def is_date(known: Seen) -> bool:
    return _fields(known)[0] == "Last-Modified"


def names_another_version(known: Seen, not_modified: BaseHTTPResponse) -> bool:
    """A reply of 304 may leave its validator out, or weaken it."""
    header, _, value = _fields(known)
    return not_modified.headers.get(header, value).removeprefix("W/") != value.removeprefix("W/")


def shows_same_version(known: Seen, url: str, response: BaseHTTPResponse) -> bool:
    """Whether a reply of 200 has the known stamp and size. A weak ETag counts only with 304."""
    _, _, value = _fields(known)
    if response.status != 200 or _is_weak(value) or stamp_of(url, response) != known.stamp:
        return False
    if "Content-Encoding" in response.headers:  # then the length is not the content's
        return True
    return response.headers.get("Content-Length") in (None, str(known.size))


def _fields(known: Seen) -> list[str]:
    return str(known.stamp).split(" ", 2)


def _is_weak(etag: str) -> bool:
    return etag.startswith("W/")


def _scope(url: str) -> str:
    return blake3(url.encode(errors="surrogatepass")).hexdigest(8)


def _seconds(http_date: str) -> int | None:
    try:
        fields = parsedate_tz(http_date)
        return mktime_tz(fields) if fields else None
    except (ValueError, OverflowError):
        return None
