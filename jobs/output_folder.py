"""The output folder: who may write to it, and how files appear in it."""

import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from mmbatch.models.errors import JobError, RunError

PART_NAME = re.compile(r"part-[0-9a-f]{32}\.parquet")
Writer = Callable[[BinaryIO], object]


class OutputFolder:
    """Locked while open. The lock dies with its process, so a killed run leaves none behind."""

    def __init__(self, path: Path) -> None:
        self.path, self._own = path, path / "_mmbatch"
        try:
            self._refuse_other_files()
            self._own.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self._own / "lock")
            self._lock.acquire(blocking=False)
        except Timeout:
            raise JobError(f"Another run is writing to {path}. Wait for it to end.") from None
        except OSError as error:
            raise JobError(f"The output folder {path} can't be used: {error.strerror}.") from error
        for unfinished in self._own.glob("*.partial"):
            unfinished.unlink()

    def parts(self) -> list[Path]:
        return sorted(path for path in self.path.iterdir() if PART_NAME.fullmatch(path.name))

    def parts_set_aside(self) -> list[Path]:
        return sorted(self._own.glob("*.aside"))

    def add_part(self, write: Writer) -> None:
        self._commit(self.path / f"part-{uuid.uuid4().hex}.parquet", write)

    def add_aside(self, write: Writer) -> None:
        self._commit(self._own / f"part-{uuid.uuid4().hex}.aside", write)

    def set_aside(self, part: Path) -> None:
        """One rename takes a part's rows out of the table, and keeps their answers."""
        part.rename(self._own / f"{part.stem}.aside")

    def write_report(self, text: str) -> None:
        self._commit(self._own / "report.json", lambda stream: stream.write(text.encode()))

    def close(self) -> None:
        self._lock.release()

    def _commit(self, target: Path, write: Writer) -> None:
        """The file appears whole, or not at all."""
        unfinished = self._own / f"{uuid.uuid4().hex}.partial"
        try:
            with unfinished.open("wb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(target)
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise RunError(f"Can't write to {self.path}: {error.strerror or error}.") from error
        finally:
            unfinished.unlink(missing_ok=True)

    def _refuse_other_files(self) -> None:
        for entry in self.path.iterdir() if self.path.exists() else ():
            if not (entry.name.startswith(("_", ".")) or PART_NAME.fullmatch(entry.name)):
                raise JobError(
                    f"The output folder {self.path} holds '{entry.name}', which mmbatch did not "
                    "write, so it would not read as one table. Choose a new or empty folder."
                )
