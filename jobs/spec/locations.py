"""Places that hold files: local paths, and URLs of object stores through fsspec."""

import re
from pathlib import Path
from typing import Any

from mmbatch.models.errors import JobError, cause_of

PART_NAME = re.compile(r"part-[0-9a-f]{32}(\.[0-9]+-of-[0-9]+)?\.parquet")
"""The name of an output's part, with its shard if the job has shards."""
LONGEST_PATH = 4096
Location = Path | str
Outputs = Location | list[Location] | None
"""Folders that are no part of the input, even where they lie inside it."""


def is_url(location: Location) -> bool:
    return isinstance(location, str) and "://" in location


def without_secrets(text: str) -> str:
    """Drops the user, the password and the query of every URL in `text`."""
    text = re.sub(r"(?<=://)[^\s/]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*=\S*", r"\1", text)


def open_location(location: Location) -> tuple[Any, str]:
    """The fsspec filesystem of a path or a URL, and the path in it."""
    from fsspec.implementations.local import LocalFileSystem

    if is_url(location):
        return open_url(str(location))
    # Not as a file: URL, in which fsspec would take the "::" of a folder's name for a chain.
    return LocalFileSystem(), str(Path(location).absolute())


def open_url(url: str) -> tuple[Any, str]:
    """The filesystem, and the path in it. Credentials come from that filesystem's own settings."""
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=True
        )
    except Exception as error:  # such as for a missing package, which fsspec names
        raise JobError(without_secrets(f"{url} can't be opened. {cause_of(error)}")) from error
    return filesystem, path.rstrip("/")
