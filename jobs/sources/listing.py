"""Finds the files of an input: one file, a folder or a glob, on disk or in an object store."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile, filterfalse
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

_LITTER = re.compile(
    r"""
    # Synology, QNAP, NetApp and other NAS boxes
    @eaDir | @Recycle | @Recently-Snapshot | @Transcode | @__thumb | @sharebin | @sharesnap
    | \#recycle | \#snapshot | ~snapshot | .*@Syno(EAStream|Resource)
    # Windows, and Office's lock files
    | \$RECYCLE\.BIN | (?-i:RECYCLER) | System\ Volume\ Information | FOUND\.\d{3}
    | (eh)?Thumbs\.db | desktop\.ini | .*Zone\.Identifier | ~\$.*
    # macOS, Linux, and unfinished work of Spark and Hadoop
    | __MACOSX | Network\ Trash\ Folder | Temporary\ Items | TheVolumeSettingsFolder | Icon\r
    | lost\+found | _temporary | .*\._COPYING_ | .*_\$folder\$
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""Files and folders that systems leave among a user's. Many hold thumbnails or deleted files."""


@dataclass(frozen=True)
class InputFile:
    path: str
    name: PurePosixPath  # from the input's folder
    filesystem: Any = None  # None on disk
    named_alone: bool = False  # the input is this file
    matched: bool = False  # by a glob

    @property
    def shown(self) -> str:
        """The name as valid text."""
        return os.fsencode(self.name).decode(errors="replace")

    @property
    def address(self) -> str:
        if self.filesystem:
            return str(self.filesystem.unstrip_protocol(self.path))
        return os.path.abspath(self.path)

    @property
    def suffix(self) -> str:
        """In lower case, and without that of its compression."""
        name = PurePosixPath(self.name.name.lower())
        if name.suffix in COMPRESSIONS:
            name = name.with_suffix("")
        return name.suffix

    def other(self, name: PurePosixPath) -> "InputFile":
        """The file of that name, from the same input folder."""
        folder = PurePosixPath(self.path).parents[len(self.name.parts) - 1]
        return InputFile(str(folder / name), name, self.filesystem)

    def exists(self) -> bool:
        return bool((self.filesystem or os.path).isfile(self.path))

    def start(self, size: int) -> bytes:
        """Nothing if it can't be read, or is a pipe or the like."""
        if self.filesystem or os.path.isfile(self.path):
            with suppress(OSError), self.open() as stream:
                return stream.read(size)
        return b""

    @contextmanager
    def open_decompressed(self) -> Iterator[BinaryIO]:
        """The file's name says how it is compressed, if at all."""
        decompress = COMPRESSIONS.get(self.name.suffix.lower())
        with self.open() as stream:
            yield decompress(stream) if decompress else stream

    def open(self) -> BinaryIO:
        if self.filesystem:
            stream: BinaryIO = self.filesystem.open(self.path, "rb", block_size=8 << 20)
            return stream
        return open(self.path, "rb")


def list_input(
    source: str, output: Outputs, *, hidden: str = "_."
) -> tuple[list[InputFile], Location]:
    """The files in name order, and where relative media paths start.

    An `output` inside the input is left out. So are names that begin with a character of `hidden`,
    and those that systems leave, unless a glob spells them out.
    """
    spelled_out = set(dropwhile(lambda name: not glob.has_magic(name), source.split("/")))

    def is_skipped(name: str) -> bool:
        return (name[0] in hidden or bool(_LITTER.fullmatch(name))) and name not in spelled_out

    resolve: Callable[[str], str]
    if is_url(source):
        filesystem, pattern = open_url(source)
        try:
            folder, paths = _list_object_store(filesystem, pattern)
        except Exception as error:  # each filesystem has errors of its own
            raise JobError(
                without_secrets(f"The input {source} can't be listed. {cause_of(error)}")
            ) from error
        location = filesystem.unstrip_protocol(folder)
        resolve = str
    else:
        filesystem = None
        pattern = source
        folder, paths = _list_disk(source, is_skipped)
        location = Path(folder)
        resolve = os.path.realpath

    outputs = _outputs_beside(source, output)
    for output_path, output_location in outputs.items():
        if PurePosixPath(resolve(folder)).is_relative_to(output_path):
            shown = without_secrets(str(output_location))
            raise JobError(f"The input lies inside the output {shown}. Choose another.")

    is_glob = PurePosixPath(pattern) != PurePosixPath(folder)
    files = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if outputs and any(map(PurePosixPath(resolve(path)).is_relative_to, outputs)):
            continue
        name = PurePosixPath(path).relative_to(folder)
        named_alone = path == pattern
        if named_alone or not any(map(is_skipped, name.parts)):
            files.append(InputFile(path, name, filesystem, named_alone, matched=is_glob))
    return files, location


def _outputs_beside(source: str, output: Outputs) -> dict[str, Location]:
    """The outputs on the input's filesystem, by their paths in it."""
    if not output:
        return {}
    outputs = output if isinstance(output, list) else [output]
    protocol = source.partition("://")[0]
    by_path = {}
    for location in outputs:
        if is_url(source):
            if str(location).startswith(f"{protocol}://"):
                _, path = open_url(str(location))
                by_path[path] = location
        elif not is_url(location):
            by_path[os.path.realpath(location)] = location
    return by_path


# Not fsspec: it takes a link to a folder for a file, and brackets in a folder's name for a glob.
def _list_disk(source: str, is_skipped: Callable[[str], bool]) -> tuple[str, list[str]]:
    """The folder that the input starts from, and the paths of its files."""
    path = Path(source)
    if path.is_file():
        return str(path.parent), [source]
    if path.is_dir():
        return source, _files_under(source, is_skipped)
    folder = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(folder))
    if not glob.has_magic(pattern):
        raise JobError(f"The input {source} does not exist.")
    paths = []
    for match in glob.glob(pattern, root_dir=folder, recursive=True):
        if not any(map(is_skipped, Path(match).parts)):
            paths += _files_under(str(folder / match), is_skipped)
    return str(folder), paths


def _files_under(root: str, is_skipped: Callable[[str], bool]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise JobError(f"The input folder {error.filename} can't be read: {error.strerror}.")

    if not os.path.isdir(root):
        return [root]
    paths = []
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        real_folder = os.path.realpath(folder)
        if real_folder in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(real_folder)
        subfolders[:] = sorted(filterfalse(is_skipped, subfolders))
        paths += [os.path.join(folder, name) for name in names]
    return paths


def _list_object_store(filesystem: Any, pattern: str) -> tuple[str, list[str]]:
    """The folder that the input starts from, and the paths of its files."""
    if filesystem.isfile(pattern):
        return pattern.rpartition("/")[0], [pattern]
    if glob.has_magic(pattern):
        parents = map(str, PurePosixPath(pattern).parents)
        folder = next(filterfalse(glob.has_magic, parents))
        paths = []
        for match, entry in filesystem.glob(pattern, detail=True).items():
            if entry["type"] == "file":
                paths.append(match)
            else:
                paths += filesystem.find(match)
    else:
        folder = pattern
        paths = filesystem.find(pattern)
    # Some tools mark a folder with an empty object.
    return folder, [path for path in paths if not path.endswith("/")]
