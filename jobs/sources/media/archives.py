"""Recognises archives: tar files, which are read, and others, which a message names."""

import re

from mmbatch.jobs.sources.listing import InputFile

_NAME = re.compile(
    r"\.(tar(\.(gz|bz2|xz|zst|lz4|lzma|lz|z))?|tgz|tbz2?|txz|tzst|zip|7z|rar|cbz|cbr)(\.\d+|\.(part)?a[a-z])?$",
    re.IGNORECASE,
)
_TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", re.IGNORECASE)
_TAR_MARKS = (b"ustar\0", b"ustar ")
_STARTS = (b"PK\x03\x04", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")


def is_archive(file: InputFile) -> bool:
    """By its name. A file that is named alone is also told by its first bytes."""
    if _NAME.search(file.name.name):
        return True
    if not file.named_alone:
        return False
    start = file.start(263)
    return start.startswith(_STARTS) or start[257:] in _TAR_MARKS


def is_tar(archive: InputFile) -> bool:
    if _NAME.search(archive.name.name):
        return _TAR_NAME.search(archive.name.name) is not None
    return archive.start(263)[257:] in _TAR_MARKS


def about_archives(archives: list[InputFile]) -> str:
    """Sentences that name them, and say what to do."""
    if all(map(is_tar, archives)):
        more = f" and {len(archives) - 1} more" if len(archives) > 1 else ""
        return (
            f"{archives[0].shown}{more} can be read as WebDataset shards only by themselves. "
            "Choose them with a glob, such as '*.tar'."
        )
    archives = [archive for archive in archives if not is_tar(archive)]
    if len(archives) == 1:
        return f"{archives[0].shown} is an archive, which mmbatch can't read. Unpack it first."
    return (
        f"{archives[0].shown} and {len(archives) - 1} more are archives, which mmbatch can't read. "
        "Unpack them first."
    )
