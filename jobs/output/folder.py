"""The output folder, on disk or in an object store: who may write, and how files appear."""

import io
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from filelock import FileLock, Timeout

from mmbatch.jobs.output.object_lock import ObjectLock
from mmbatch.jobs.spec.locations import PART_NAME, Location, is_url, open_location, without_secrets
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.models.errors import JobError, RunError, cause_of

OWN = "_mmbatch"
"""The subfolder for all that is not the table. Readers of Parquet skip such a name."""
DISCARDED = "discarded"
"""While this file is in `OWN`, all parts are void, and are being deleted."""
Writer = Callable[[BinaryIO], object]
OwnRows = Callable[[pa.Array], pa.Array]
"""Tells for each of these row indices whether the row is this shard's."""


def open_output(location: Location, shard: Shard = WHOLE) -> "OutputFolder":
    """Locked until it is closed."""
    folder: OutputFolder
    try:
        if is_url(location):
            folder = ObjectStoreOutput(str(location), shard)
        else:
            folder = DiskOutput(Path(location), shard)
        with ExitStack() as on_failure:
            on_failure.callback(folder.close)
            folder.clear_up()
            on_failure.pop_all()
        return folder
    except JobError:
        raise
    except Exception as error:  # each filesystem has errors of its own
        message = f"The output {location} can't be used: {_cause(error)}."
        raise JobError(without_secrets(message)) from error


def new_part_name() -> str:
    """Going away: a name says whose the file is, so use `OutputFolder.new_part_name`."""
    return f"part-{uuid.uuid4().hex}.parquet"


def new_aside_name() -> str:
    """Going away: use `OutputFolder.new_aside_name`."""
    return f"{OWN}/part-{uuid.uuid4().hex}.aside"


def _partial_name() -> str:
    return f"{OWN}/{uuid.uuid4().hex}.partial"


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or cause_of(error)


class OutputFiles:
    """Reads an output. It takes no lock and changes nothing, so a run may be at work there."""

    def __init__(self, location: Location, shard: Shard | None = None) -> None:
        self.shard = shard
        self.shown = without_secrets(str(location))
        self._filesystem, self._root = open_location(location)

    def parts(self) -> list[str]:
        with self._failing_clearly("read"):
            return sorted(filter(PART_NAME.fullmatch, self._names(self._root)))

    def parts_set_aside(self) -> list[str]:
        return self._own_files(".aside")

    def borrowed_parts(self) -> list[str]:
        """Other shards' files, whose answers may be reused. They may vanish at any time."""
        return []

    def records(self) -> list[str]:
        """The files in which this shard's scans noted what they read."""
        return self._own_files(".scan")

    def borrowed_records(self) -> list[str]:
        """Those that runs with another number of shards left. They may vanish at any time."""
        return []

    def is_discarded(self) -> bool:
        """Whether a run was killed while it deleted the answers."""
        return f"{OWN}/{DISCARDED}" in self._own_files(DISCARDED)

    def open(self, name: str) -> BinaryIO:
        stream: BinaryIO = self._filesystem.open(f"{self._root}/{name}", "rb")
        return stream

    def _own_files(self, ending: str) -> list[str]:
        with self._failing_clearly("read"):
            names = self._names(f"{self._root}/{OWN}")
        return sorted(f"{OWN}/{name}" for name in names if name.endswith(ending))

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

    def __init__(self, location: Location, shard: Shard) -> None:
        super().__init__(location, shard)
        for name in self._names(self._root):
            if not (name.startswith(("_", ".")) or PART_NAME.fullmatch(name)):
                raise JobError(
                    f"The output {self.shown} holds '{name}', which mmbatch did not write, so it "
                    "would not read as one table. Choose a new or empty folder."
                )

    def clear_up(self) -> None:
        """After a run that was killed."""
        self.drop_staged()
        if self.is_discarded():
            self.discard()

    def awaits_adoption(self) -> bool:
        """Whether rows of this shard may lie in parts that are not yet among `parts`."""
        return False

    def adopt(self, own_rows: OwnRows, input_rows: int) -> None:
        """After the scan: makes every part that holds a row of this shard one of `parts`."""

    def new_part_name(self) -> str:
        return new_part_name()

    def new_aside_name(self) -> str:
        return new_aside_name()

    def add_record(self, write: Writer) -> None:
        self._add(f"{OWN}/{uuid.uuid4().hex}.scan", write)

    def add_part(self, write: Writer) -> None:
        self._add(new_part_name(), write)

    def add_aside(self, write: Writer) -> None:
        self._add(new_aside_name(), write)

    def replace(self, part: str, write: Writer) -> None:
        """Whoever opens the part gets either its old rows or its new ones."""
        self._add(part, write)

    def stage(self, write: Writer) -> str:
        """Writes a file out of readers' sight, and returns its name for `publish`."""
        staged = _partial_name()
        self._add(staged, write)
        return staged

    def publish(self, staged: str, name: str) -> None:
        with self._writing():
            self._move(staged, name)

    def drop_staged(self) -> None:
        for staged in self._own_files(".partial"):
            self.remove(staged)

    def discard(self) -> None:
        """Deletes every answer. If this is cut short, no later run uses those that are left."""
        self._add(f"{OWN}/{DISCARDED}", lambda stream: None)
        for name in self.parts() + self.parts_set_aside():
            self.remove(name)
        self.remove(f"{OWN}/{DISCARDED}")

    def set_aside(self, part: str) -> None:
        """Takes a part's rows out of the table, and keeps their answers."""
        with self._writing():
            self._move(part, f"{OWN}/{part.removesuffix('.parquet')}.aside")

    def remove(self, name: str) -> None:
        with self._writing():
            self._remove(name)

    def write_report(self, text: str) -> None:
        self._add(f"{OWN}/report.json", lambda stream: stream.write(text.encode()))

    def _add(self, name: str, write: Writer) -> None:
        with self._writing():
            self._commit(name, write)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._failing_clearly():
            try:
                yield
            except FileNotFoundError:
                self.confirm_lock()  # the likely cause, and the one to name
                raise

    def confirm_lock(self) -> None:
        with self._failing_clearly():
            if not self._holds_lock():
                raise RunError(
                    f"This run has lost its lock on {self.shown}, and writes no more to it. The "
                    "folder or its lock was deleted or moved, or another run has taken over."
                )

    def _remove(self, name: str) -> None:
        self.confirm_lock()
        self._filesystem.rm_file(f"{self._root}/{name}")

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _holds_lock(self) -> bool: ...

    @abstractmethod
    def _commit(self, name: str, write: Writer) -> None: ...

    @abstractmethod
    def _move(self, name: str, target: str) -> None: ...


class DiskOutput(OutputFolder):
    """The lock dies with its process, so a killed run leaves none behind."""

    def __init__(self, path: Path, shard: Shard) -> None:
        self._path = path.absolute()
        super().__init__(path, shard)
        (path / OWN).mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / OWN / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise JobError(f"Another run is writing to {path}. Wait for it to end.") from None
        self._lock_file = (path / OWN / "lock").stat()

    def close(self) -> None:
        self._lock.release()

    def _holds_lock(self) -> bool:
        """The lock is on a file and not on its name, under which a later run makes another."""
        try:
            return os.path.samestat(self._lock_file, (self._path / OWN / "lock").stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _commit(self, name: str, write: Writer) -> None:
        # Not through fsspec, which syncs nothing, and whose commit copies from the temp folder.
        self.confirm_lock()
        unfinished = _partial_name()
        try:
            with (self._path / unfinished).open("wb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            self._move(unfinished, name)
        finally:
            (self._path / unfinished).unlink(missing_ok=True)

    def _move(self, name: str, target: str) -> None:
        self.confirm_lock()
        os.replace(self._path / name, self._path / target)
        folder = os.open((self._path / target).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class ObjectStoreOutput(OutputFolder):
    """An upload is atomic. A move is a copy and a delete, and a kill between them is harmless."""

    def __init__(self, url: str, shard: Shard) -> None:
        super().__init__(url, shard)
        self._lock = ObjectLock(self._filesystem, f"{self._root}/{OWN}", self.shown)

    def close(self) -> None:
        self._lock.release()

    def _holds_lock(self) -> bool:
        return self._lock.is_ours()

    def _commit(self, name: str, write: Writer) -> None:
        buffer = io.BytesIO()
        write(buffer)
        self.confirm_lock()
        self._filesystem.pipe_file(f"{self._root}/{name}", buffer.getvalue())

    def _move(self, name: str, target: str) -> None:
        self.confirm_lock()
        self._filesystem.cp_file(f"{self._root}/{name}", f"{self._root}/{target}")
        self._remove(name)
