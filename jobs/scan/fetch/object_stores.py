"""Opens and stamps a URL of an object store, or of any other filesystem that fsspec knows."""

import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from mmbatch.jobs.scan.fetch.addresses import HOW_TO_ALLOW, public_addresses
from mmbatch.jobs.scan.fetch.outcomes import PIECE_BYTES, Body, UnreachableError, is_passing
from mmbatch.jobs.scan.fetch.validators import SETTLED_SECONDS
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError

# What follows these names a bucket or a file, never a host that the cell could choose.
WITHOUT_HOST = re.compile(r"s3a?|gc?s|az|abfss?|adl|oss|oci|hf|memory|file|local|zip|tar")
WITH_HOST = re.compile(r"s?ftp|ssh|smb|hdfs")

# Each filesystem has its own names for these.
CHECKSUM_FIELDS = ("ETag", "etag", "md5Hash", "crc32c", "blob_id", "CRC")
TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "created")
# Their libraries' errors share no base class, but are named alike.
_NETWORK_ERROR = re.compile(r"Timeout|Connect|gaierror|IncompleteRead|Payload|ServiceRequest")


@contextmanager
def open_object(url: str, known: Seen | None, settings: FetchSettings) -> Iterator[Body | Seen]:
    """Gives `known` back if the URL still holds that. Raises RowError or UnreachableError."""
    import fsspec

    protocol = url.partition(":")[0]
    is_chained = "::" in url
    try:
        if not settings.allow_private:
            for link in url.split("::"):
                _check_link(link)
        filesystem, path = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache(path)  # a listing may be left from an earlier run
        stamp = None
        # The large stores' files ask for their details when opened, which saves a request.
        if known or not filesystem.async_impl:
            stamp = stamp_of(filesystem.info(path), is_chained)
        if known and stamp and stamp == known.stamp:
            yield known
            return
        with filesystem.open(path, "rb") as stream:
            if filesystem.async_impl:
                stamp = stamp_of(getattr(stream, "details", {}), is_chained)
            yield Body(iter(partial(stream.read, 8 * PIECE_BYTES), b""), None, stamp)
    except (RowError, UnreachableError):
        raise
    except ImportError as error:
        raise RowError(f"a {protocol} URL needs another package: {error}") from None
    except Exception as error:
        raise _explain(error, protocol) from None


def stamp_of(details: Mapping[str, Any], is_chained: bool) -> str | None:
    """The size with a checksum, or else with times that a further write would change."""
    size = details.get("size")
    for field in CHECKSUM_FIELDS:
        if details.get(field):
            return f"{field} {size} {details[field]}"
    if is_chained:  # the times of an archive's members are whatever its maker chose
        return None
    times = []
    for field in TIME_FIELDS:
        moment = details.get(field)
        if isinstance(moment, datetime):
            moment = moment.timestamp()
        if moment and isinstance(moment, int | float):
            times.append(moment)
    if not times or time.time() - max(times) < SETTLED_SECONDS:
        return None
    return f"times {size} {times}"


def _explain(error: Exception, protocol: str) -> RowError | UnreachableError:
    """Leaves out the error's text, which may repeat the URL, secrets and all."""
    message = f"the {protocol} URL can't be read ({type(error).__name__})"
    cause: BaseException | None = error
    while cause is not None:
        status = _status_of(cause)
        # The libraries have retried already. S3 asks to slow down with 503.
        if status in (429, 503):
            return UnreachableError(message, status=status, retry_after=0.0)
        if status and is_passing(status):
            return UnreachableError(message, may_retry=False, status=status)
        if status:
            break
        if any(_NETWORK_ERROR.search(kind.__name__) for kind in type(cause).__mro__):
            return UnreachableError(message, may_retry=False)
        cause = cause.__cause__
    return RowError(message)


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, wherever botocore, gcsfs, Azure, aiohttp or the Hub's client keeps it."""
    response = getattr(error, "response", None)
    candidates = [getattr(response, "status_code", None)]
    if isinstance(response, dict):
        candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    candidates += [getattr(error, name, None) for name in ("status", "status_code", "code")]
    for status in candidates:
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _check_link(link: str) -> None:
    """fsspec makes its own connections, so what it may reach is settled before it starts."""
    protocol = link.partition("://")[0]
    if WITH_HOST.fullmatch(protocol):
        try:
            public_addresses(urlsplit(link).hostname or "localhost")
        except socket.gaierror:
            cause = f"the host of the {protocol} URL can't be found"
            raise UnreachableError(cause, may_retry=False) from None
    elif not (WITHOUT_HOST.fullmatch(protocol) or link.startswith("/")):
        raise RowError(
            f"where this {protocol.partition(':')[0]:.20} URL leads can't be checked; "
            f"to fetch it all the same, {HOW_TO_ALLOW}"
        )
