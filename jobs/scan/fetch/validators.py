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
    header, scope, value = known.stamp.split(" ", 2)
    if scope != ANY_URL and scope != _scope(url):
        return {}
    return {CONDITIONS[header]: value}


def is_unchanged(known: Seen, url: str, response: BaseHTTPResponse) -> bool:
    """Judges the response to a request that had `condition`."""
    header, _, value = str(known.stamp).split(" ", 2)
    if response.status == 304:
        return response.headers.get(header, value).removeprefix("W/") == value.removeprefix("W/")
    # A server may ignore the condition, and yet show by its headers that nothing has changed.
    if response.status != 200 or _is_weak(value) or stamp_of(url, response) != known.stamp:
        return False
    return "Content-Encoding" in response.headers or response.length_remaining in (None, known.size)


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
