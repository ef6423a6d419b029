"""Finds the files of an input: one file, a folder or a glob, on disk or in an object store."""

import bz2
import glob
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import pyarrow as pa

from mmbatch.jobs.spec.locations import Location, Outputs, is_url, open_url, without_secrets
from mmbatch.models.errors import JobError, cause_of

COMPRESSIONS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
}


@dataclass(frozen=True)
class InputFile:
    path: str
    name: PurePosixPath  # from the input's folder
    filesystem: Any = None  # None on disk
    named_alone: bool = False
    matched: bool = False  # by a glob

    @property
    def shown(self) -> str:
        return os.fsencode(self.name).decode(errors="replace")

    @property
    def suffix(self) -> str:
        """In lower case, and without that of its compression."""
        name = PurePosixPath(self.name.name.lower())
        return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix

    def start(self, size: int) -> bytes:
        """Nothing if it can't be read, or is a pipe or the like."""
        if self.filesystem or os.path.isfile(self.path):
            with suppress(OSError), self.open() as stream:
                return stream.read(size)
        return b""

    @contextmanager
    def open_plain(self) -> Iterator[BinaryIO]:
        """Decompressed, if its name says so."""
        with self.open() as stream:
            unpack = COMPRESSIONS.get(self.name.suffix.lower())
            yield unpack(stream) if unpack else stream

    def open(self) -> BinaryIO:
        if self.filesystem:
            return self.filesystem.open(self.path, "rb", block_size=8 << 20)  # type: ignore[no-any-return]
        return open(self.path, "rb")


def list_input(
    source: str, output: Outputs, hidden: str = "_."
) -> tuple[list[InputFile], Location]:
    """The files in name order, and where relative media paths start.

    Names that begin with a character of `hidden` are left out, as is an `output` inside the input.
    """
    filesystem, outputs = None, output if isinstance(output, list) else [output] if output else []
    if is_url(source):
        filesystem, pattern = open_url(source)
        try:
            folder, paths = _in_object_store(filesystem, pattern)
        except Exception as error:  # each filesystem has errors of its own
            raise JobError(
                without_secrets(f"The input {source} can't be listed. {cause_of(error)}")
            ) from error
        protocol = source.partition("://")[0]
        inside = {
            open_url(str(one))[1]: one for one in outputs if str(one).startswith(f"{protocol}://")
        }
    else:
        pattern = source
        folder, paths = _on_disk(source, hidden)
        inside = {os.path.realpath(one): one for one in outputs if not is_url(one)}
    real = str if filesystem else os.path.realpath
    for path, given in inside.items():
        if PurePosixPath(real(folder)).is_relative_to(path):
            shown = without_secrets(str(given))
            raise JobError(f"The input lies inside the output {shown}. Choose another.")
    is_glob = PurePosixPath(pattern) != PurePosixPath(folder)
    files = [
        InputFile(
            path, PurePosixPath(path).relative_to(folder), filesystem, path == pattern, is_glob
        )
        for path in sorted(set(paths), key=lambda path: path.split("/"))
        if not (inside and any(map(PurePosixPath(real(path)).is_relative_to, inside)))
    ]
    visible = [
        file
        for file in files
        if file.named_alone or not any(part[0] in hidden for part in file.name.parts)
    ]
    return visible, filesystem.unstrip_protocol(folder) if filesystem else Path(folder)


def _on_disk(source: str, hidden: str) -> tuple[str, list[str]]:
    path = Path(source)
    if path.is_file():
        return str(path.parent), [source]
    if path.is_dir():
        return source, _files_under(source, hidden)
    folder = next(parent for parent in path.parents if parent.is_dir())
    if not glob.has_magic(pattern := str(path.relative_to(folder))):
        raise JobError(f"The input {source} does not exist.")
    matches = (str(folder / name) for name in glob.glob(pattern, root_dir=folder, recursive=True))
    return str(folder), [file for match in matches for file in _files_under(match, hidden)]


def _files_under(root: str, hidden: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise JobError(f"The input folder {error.filename} can't be read: {error.strerror}.")

    if not os.path.isdir(root):
        return [root]
    files, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if name[0] not in hidden)
        files += [os.path.join(folder, name) for name in names]
    return files


def _in_object_store(filesystem: Any, pattern: str) -> tuple[str, list[str]]:
    if filesystem.isfile(pattern):
        return pattern.rpartition("/")[0], [pattern]
    if not glob.has_magic(pattern):
        return pattern, [path for path in filesystem.find(pattern) if not path.endswith("/")]
    folder = next(
        str(one) for one in PurePosixPath(pattern).parents if not glob.has_magic(str(one))
    )
    matches = filesystem.glob(pattern, detail=True).items()
    found = (
        [path] if entry["type"] == "file" else filesystem.find(path) for path, entry in matches
    )
    return folder, [path for paths in found for path in paths if not path.endswith("/")]
