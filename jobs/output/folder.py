"""The output folder, on disk or in an object store: who may write, and how files appear."""

import io
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from mmbatch.jobs.output.object_lock import ObjectLock
from mmbatch.jobs.spec.locations import PART_NAME, Location, is_url, open_location, without_secrets
from mmbatch.models.errors import JobError, RunError, cause_of

OWN = "_mmbatch"
"""The subfolder for all that is not the table. Readers of Parquet skip such a name."""
Writer = Callable[[BinaryIO], object]


def open_output(location: Location) -> "OutputFolder":
    """Locked until it is closed."""
    try:
        if is_url(location):
            return ObjectStoreOutput(str(location))
        return DiskOutput(Path(location))
    except JobError:
        raise
    except Exception as error:  # each filesystem has errors of its own
        message = f"The output {location} can't be used: {_cause(error)}."
        raise JobError(without_secrets(message)) from error


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or cause_of(error)


class OutputFiles:
    """Reads an output. It takes no lock and changes nothing, so a run may be at work there."""

    def __init__(self, location: Location) -> None:
        self.shown = without_secrets(str(location))
        self._filesystem, self._root = open_location(location)

    def parts(self) -> list[str]:
        with self._failing_clearly("read"):
            return sorted(filter(PART_NAME.fullmatch, self._names(self._root)))

    def parts_set_aside(self) -> list[str]:
        with self._failing_clearly("read"):
            names = self._names(f"{self._root}/{OWN}")
        return sorted(f"{OWN}/{name}" for name in names if name.endswith(".aside"))

    def open(self, name: str) -> BinaryIO:
        stream: BinaryIO = self._filesystem.open(f"{self._root}/{name}", "rb")
        return stream

    def _names(self, folder: str) -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self._filesystem.ls(folder, detail=False)]
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in paths if path != folder]

    @contextmanager
    def _failing_clearly(self, verb: str = "write to") -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            message = f"Can't {verb} {self.shown}: {_cause(error)}."
            raise RunError(without_secrets(message)) from error


class OutputFolder(OutputFiles, ABC):
    """Files are named from the folder. Each appears whole, or not at all."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        for name in self._names(self._root):
            if not (name.startswith(("_", ".")) or PART_NAME.fullmatch(name)):
                raise JobError(
                    f"The output {self.shown} holds '{name}', which mmbatch did not write, so it "
                    "would not read as one table. Choose a new or empty folder."
                )

    def add_part(self, write: Writer) -> None:
        self._add(f"part-{uuid.uuid4().hex}.parquet", write)

    def add_aside(self, write: Writer) -> None:
        self._add(f"{OWN}/part-{uuid.uuid4().hex}.aside", write)

    def set_aside(self, part: str) -> None:
        """Takes a part's rows out of the table, and keeps their answers."""
        with self._failing_clearly():
            self._move(part, f"{OWN}/{part.removesuffix('.parquet')}.aside")

    def remove(self, name: str) -> None:
        with self._failing_clearly():
            self._remove(name)

    def write_report(self, text: str) -> None:
        self._add(f"{OWN}/report.json", lambda stream: stream.write(text.encode()))

    def _add(self, name: str, write: Writer) -> None:
        with self._failing_clearly():
            self._commit(name, write)

    def _remove(self, name: str) -> None:
        self._filesystem.rm_file(f"{self._root}/{name}")

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _commit(self, name: str, write: Writer) -> None: ...

    @abstractmethod
    def _move(self, name: str, target: str) -> None: ...


class DiskOutput(OutputFolder):
    """The lock dies with its process, so a killed run leaves none behind."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)
        (path / OWN).mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / OWN / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise JobError(f"Another run is writing to {path}. Wait for it to end.") from None
        for unfinished in (path / OWN).glob("*.partial"):
            unfinished.unlink()

    def close(self) -> None:
        self._lock.release()

    def _commit(self, name: str, write: Writer) -> None:
        # Not through fsspec, which syncs nothing, and whose commit copies from the temp folder.
        unfinished = f"{OWN}/{uuid.uuid4().hex}.partial"
        try:
            with (self._path / unfinished).open("wb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            self._move(unfinished, name)
        finally:
            (self._path / unfinished).unlink(missing_ok=True)

    def _move(self, name: str, target: str) -> None:
        os.replace(self._path / name, self._path / target)
        folder = os.open((self._path / target).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class ObjectStoreOutput(OutputFolder):
    """An upload is atomic. A move is a copy and a delete, and a kill between them is harmless."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._lock = ObjectLock(self._filesystem, f"{self._root}/{OWN}/lease", self.shown)

    def close(self) -> None:
        self._lock.release()

    def _commit(self, name: str, write: Writer) -> None:
        buffer = io.BytesIO()
        write(buffer)
        self._lock.confirm()
        self._filesystem.pipe_file(f"{self._root}/{name}", buffer.getvalue())

    def _move(self, name: str, target: str) -> None:
        self._lock.confirm()
        self._filesystem.cp_file(f"{self._root}/{name}", f"{self._root}/{target}")
        self._remove(name)

    def _remove(self, name: str) -> None:
        self._lock.confirm()
        super()._remove(name)
