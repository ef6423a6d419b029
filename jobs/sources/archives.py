"""Recognises archives, so that a message can name them as the cause."""

import re

from mmbatch.jobs.sources.listing import InputFile

_NAME = re.compile(
    r"\.(tar(\.(gz|bz2|xz|zst|lz4|lzma|lz|z))?|tgz|tbz2?|txz|tzst|zip|7z|rar|cbz|cbr)(\.\d+|\.(part)?a[a-z])?$",
    re.IGNORECASE,
)
_STARTS = (b"PK\x03\x04", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")


def is_archive(file: InputFile) -> bool:
    """By its name. A file that is named alone is also told by its first bytes."""
    if _NAME.search(file.name.name):
        return True
    if not file.named_alone:
        return False
    start = file.start(263)
    return start.startswith(_STARTS) or start[257:] in (b"ustar\0", b"ustar ")


def about_archives(archives: list[InputFile]) -> str:
    """Sentences that name them, and say what to do."""
    if len(archives) == 1:
        return f"{archives[0].shown} is an archive, which mmbatch can't read. Unpack it first."
    return (
        f"{archives[0].shown} and {len(archives) - 1} more are archives, which mmbatch can't read. "
        "Unpack them first."
    )
