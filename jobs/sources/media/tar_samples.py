"""Walks a tar file's headers, and groups neighbouring files of one name into samples."""

import os
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.models.errors import JobError, cause_of

LARGEST_FILE = 2**31 - 2**25  # an Arrow array holds it, beside the rest of its batch
_NAME = re.compile(r"((?:.*/)?[^./][^./]*)\.([^/]+)", re.DOTALL)
_COMPRESSED = re.compile(r"\.(t?gz|bz2|tbz2?|t?xz|zst)$", re.IGNORECASE)


@dataclass
class Sample:
    key: str
    offset: int  # of its first header
    size: int = 0
    files: dict[str, bytes | None] = field(default_factory=dict)  # by extension; None if not read
    problem: str | None = None


class _StrictHeader(tarfile.TarInfo):
    """tarfile would take a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(str(error)) from None


def is_compressed(file: InputFile) -> bool:
    return _COMPRESSED.search(file.name.name) is not None


def samples_in(
    file: InputFile, is_read: Callable[[str], bool], offset: int = 0
) -> Iterator[Sample]:
    """`is_read` tells by a file's extension whether its content is needed.

    Where the tar is damaged, a last sample has that as its problem.
    """
    sample = None
    try:
        with _opened(file, offset) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                name = _NAME.fullmatch(os.fsencode(member.name).decode(errors="replace"))
                if member.isdir() or not name or "__MACOSX/" in member.name:
                    continue
                key, extension = name[1].removeprefix("./"), name[2].lower()
                if sample is None or key != sample.key or extension in sample.files:
                    if sample:
                        yield sample
                    sample = Sample(key, member.offset)
                _add_file(sample, archive, member, extension, is_read=is_read(extension))
    except (FileNotFoundError, PermissionError) as error:
        raise JobError(f"The input {file.path} can't be read. {cause_of(error)}") from error
    except (tarfile.TarError, EOFError, OSError) as error:
        where = "at this sample, and any after it are lost" if sample else "at its start"
        sample = sample or Sample("", offset)
        sample.problem = f"{file.shown} is cut short or damaged {where} ({cause_of(error)})"
    if sample:
        yield sample


@contextmanager
def _opened(file: InputFile, offset: int) -> Iterator[tarfile.TarFile]:
    with file.open_decompressed() as stream:
        if offset:
            stream.seek(offset)
        mode: Any = "r|*" if is_compressed(file) else "r:"
        with tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader) as archive:
            yield archive


def _add_file(
    sample: Sample,
    archive: tarfile.TarFile,
    member: tarfile.TarInfo,
    extension: str,
    *,
    is_read: bool,
) -> None:
    sample.files[extension] = None
    sample.size += member.size
    if not is_read:
        return
    if not member.isfile():
        sample.problem = (
            f"its .{extension} is a link, and not a file; pack with tar's --dereference "
            "and --hard-dereference"
        )
    elif member.size > LARGEST_FILE:
        sample.problem = f"its .{extension} has over 2 GB, the most for a file in a tar"
    else:
        content = archive.extractfile(member)
        assert content
        sample.files[extension] = content.read()
