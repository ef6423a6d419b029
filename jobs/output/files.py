"""Lists and opens the files of an output, as one shard sees them or as a reader does."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.output import names
from mmbatch.jobs.output.names import (
    ASIDE,
    COPY,
    DISCARDED,
    OWN,
    RECORD,
    REPORT,
    TOTAL_REPORT,
    owner_of,
)
from mmbatch.jobs.spec.locations import PART_NAME, Location, open_location, without_secrets
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.models.errors import RunError, cause_of

FOOTER_KEY = b"mmbatch"
BORROWED_BYTES = 32 << 20
"""How much a shard reads of its siblings' files. All of them would cost N times the table."""
LEAST_FILE_BYTES = 256 << 10
"""What a smaller file counts for, since each takes a request."""


class OutputFiles:
    """Reads an output. It takes no lock and changes nothing, so a run may be at work there.

    To a shard, a file is its own, a *sibling's* (the same N), or *former* (another N).
    Without a shard, all files count as its own.
    """

    def __init__(self, location: Location, shard: Shard | None = None) -> None:
        self.shard = shard or WHOLE
        self.shown = without_secrets(str(location))
        self._sees_all = shard is None
        self._filesystem, self._root = open_location(location)

    def parts(self) -> list[str]:
        return list(filter(self.is_own, self.all_parts()))

    def parts_set_aside(self) -> list[str]:
        return self.own_files(ASIDE)

    def borrowed_parts(self) -> list[str]:
        """Other shards' files, whose answers may be reused. They may vanish at any time.

        These are all former files, and as many of the siblings' as are cheap to read.
        """
        # The table is listed first, because a part is copied or set aside before it goes.
        table = self._sizes("")
        hidden = self._sizes(f"{OWN}/")
        borrowed = [name for name in hidden if name.endswith(COPY)]
        sizes = {name: size for name, size in hidden.items() if name.endswith(ASIDE)}
        for name, size in table.items():
            has_copy = self.is_former(name) and names.out_of_sight(name, COPY) in hidden
            if PART_NAME.fullmatch(name) and not has_copy:
                sizes[name] = size
        borrowed += filter(self.is_former, sizes)
        of_siblings = {name: size for name, size in sizes.items() if self.is_siblings(name)}
        return sorted(borrowed + self._affordable(of_siblings))

    def records(self) -> list[str]:
        """The files in which this shard's scans noted what they read."""
        return self.own_files(RECORD)

    def borrowed_records(self) -> list[str]:
        """Those that runs with another number of shards left. They may vanish at any time."""
        return list(filter(self.is_former, self.hidden_files(RECORD)))

    def total_report(self) -> bytes:
        """Empty if there is none."""
        with self.failing_clearly("read"), suppress(FileNotFoundError):
            return self.read(TOTAL_REPORT)
        return b""

    def shard_reports(self, shard_count: int) -> dict[int, bytes]:
        """By the shard's number. An object store fetches them side by side."""
        paths = []
        for name in self.hidden_files(".json"):
            if names.stem_of(name) == REPORT and owner_of(name).total == shard_count:
                paths.append(f"{self._root}/{name}")
        everything = [None] * len(paths)
        with self.failing_clearly("read"):
            contents = self._filesystem.cat_ranges(paths, everything, everything)
            reports = {}
            for path, content in zip(paths, contents, strict=True):
                if isinstance(content, bytes):
                    reports[owner_of(path).number] = content
                elif not isinstance(content, FileNotFoundError):
                    raise content
        return reports

    def is_discarded(self) -> bool:
        """Whether a run was killed while it deleted the answers."""
        for name in self.hidden_files():
            if names.stem_of(name) == DISCARDED and not self.is_siblings(name):
                return True
        return False

    def open(self, name: str) -> BinaryIO:
        if self.is_own(name) or name.endswith(COPY):
            return self._stream(name)
        if self.is_former(name) and PART_NAME.fullmatch(name):
            return self._open_with_all_rows(name)
        return io.BytesIO(self.read(name))  # at once, since its owner may replace it

    def read(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(f"{self._root}/{name}"))

    def exists(self, name: str) -> bool:
        return bool(self._filesystem.exists(f"{self._root}/{name}"))

    def is_own(self, name: str) -> bool:
        return self._sees_all or owner_of(name) == self.shard

    def is_former(self, name: str) -> bool:
        return not self._sees_all and owner_of(name).total != self.shard.total

    def is_siblings(self, name: str) -> bool:
        return not self.is_own(name) and not self.is_former(name)

    def all_parts(self) -> list[str]:
        """The whole table."""
        with self.failing_clearly("read"):
            return sorted(filter(PART_NAME.fullmatch, self._names("")))

    def former_parts(self) -> list[str]:
        return list(filter(self.is_former, self.all_parts()))

    def hidden_files(self, ending: str = "") -> list[str]:
        """Every shard's files in `OWN`."""
        with self.failing_clearly("read"):
            return sorted(name for name in self._names(f"{OWN}/") if name.endswith(ending))

    def own_files(self, ending: str) -> list[str]:
        return list(filter(self.is_own, self.hidden_files(ending)))

    def first_with_answers(self, parts: Iterable[str]) -> tuple[str, dict[str, Any]] | None:
        """Its name and its settings. Parts that are gone or damaged are left to their owners."""
        for name in parts:
            with self.failing_clearly("read"), suppress(FileNotFoundError, pa.ArrowInvalid):
                with self._stream(name) as stream:
                    footer = footer_of(pq.ParquetFile(stream))
                if footer.get("answers"):
                    return name, footer["settings"]
        return None

    @contextmanager
    def failing_clearly(self, verb: str = "write to") -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            message = f"Can't {verb} {self.shown}: {cause(error)}."
            raise RunError(without_secrets(message)) from error

    def _affordable(self, sizes: dict[str, int]) -> list[str]:
        """One that has answers is always among them, so that other settings are noticed."""
        chosen = set()
        room = BORROWED_BYTES
        for name, size in sizes.items():  # those set aside come first: their rows have moved
            cost = max(size, LEAST_FILE_BYTES)
            if cost <= room:
                chosen.add(name)
                room -= cost
        if len(chosen) < len(sizes):
            sample = self.first_with_answers(sorted(sizes, key=sizes.__getitem__))
            if sample:
                chosen.add(sample[0])
        return list(chosen)

    def _open_with_all_rows(self, part: str) -> BinaryIO:
        """A sibling may take rows out of a former part at any time, but copies it first."""
        copy = names.out_of_sight(part, COPY)
        with suppress(FileNotFoundError):
            content = self.read(part)
            if not self.exists(copy):
                return io.BytesIO(content)
        return self._stream(copy)

    def _stream(self, name: str) -> BinaryIO:
        stream: BinaryIO = self._filesystem.open(f"{self._root}/{name}", "rb")
        return stream

    def _names(self, folder: str) -> list[str]:
        """`folder` is empty, or ends with a slash."""
        return [folder + name for name in names_in(self._filesystem, f"{self._root}/{folder}")]

    def _sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with self.failing_clearly("read"), suppress(FileNotFoundError):
            for entry in self._filesystem.ls(f"{self._root}/{folder}".rstrip("/"), detail=True):
                sizes[folder + entry["name"].rpartition("/")[2]] = entry["size"]
        return sizes


def names_in(filesystem: Any, folder: str) -> list[str]:
    folder = folder.removesuffix("/")
    try:
        paths = [path.rstrip("/") for path in filesystem.ls(folder, detail=False)]
    except FileNotFoundError:
        return []
    return [path.rpartition("/")[2] for path in paths if path != folder]


def footer_of(file: pq.ParquetFile) -> dict[str, Any]:
    """Empty for a file that mmbatch did not write."""
    return dict(json.loads((file.metadata.metadata or {}).get(FOOTER_KEY, "{}")))


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or cause_of(error)
