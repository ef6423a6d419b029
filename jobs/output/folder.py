"""The output folder as a run uses it, on disk or in an object store."""

import io
import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mmbatch.jobs.output import names
from mmbatch.jobs.output.files import OutputFiles, cause
from mmbatch.jobs.output.lock import DiskLock
from mmbatch.jobs.output.locked_files import LockedFiles, Writer
from mmbatch.jobs.output.names import ASIDE, NOTE, OWN, PART, RECORD, REPORT, STAGED, TOTAL_REPORT
from mmbatch.jobs.output.object_lock import ObjectLock
from mmbatch.jobs.output.setting_changes import refuse_changes
from mmbatch.jobs.output.shards import adoption, discarding, notes
from mmbatch.jobs.output.shards.adoption import OwnRows
from mmbatch.jobs.spec.locations import PART_NAME, Location, is_url, without_secrets
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.keys import hash_fields

__all__ = ["OWN", "OutputFiles", "OutputFolder", "OwnRows", "Writer", "open_output"]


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
        message = f"The output {location} can't be used: {cause(error)}."
        raise JobError(without_secrets(message)) from error


class OutputFolder(LockedFiles):
    """A shard changes only its own files, except through `adopt`, `discard` and `finish`."""

    def __init__(self, location: Location, shard: Shard) -> None:
        super().__init__(location, shard)
        self.settings_digest: str | None = None
        self._settings: dict[str, Any] | None = None
        self._overwrites = False
        self._has_reported = False
        self._awaits_adoption = False
        for name in self._names(""):
            if not (name.startswith(("_", ".")) or PART_NAME.fullmatch(name)):
                raise JobError(
                    f"The output {self.shown} holds '{name}', which mmbatch did not write, so it "
                    "would not read as one table. Choose a new or empty folder."
                )

    def clear_up(self) -> None:
        """After a run that was killed. No run of another N is alive, but siblings may be."""
        for name in self.hidden_files():
            if name.endswith((STAGED, NOTE)) and not self.is_siblings(name):
                self.remove_all([name])
        discarding.end_discards(self)
        adoption.forget_other_changes(self)
        self._awaits_adoption = bool(self.former_parts())

    def announce(self, settings: dict[str, Any], kept_names: list[str], *, overwrite: bool) -> None:
        """Refuses the job if a sibling is running with other settings."""
        self._settings = settings
        self._overwrites = overwrite
        if self.shard != WHOLE:
            described = json.dumps([settings, kept_names], sort_keys=True)
            self.settings_digest = hash_fields(described).hex()[:16]
            notes.announce(self, self.settings_digest)

    def borrowed_parts(self) -> list[str]:
        """A run that overwrites reuses nothing, so it sees only what `discard` would delete."""
        if not self._overwrites:
            return super().borrowed_parts()
        files = discarding.files_to_discard(self, self._agrees)
        return [name for name in files if not self.is_own(name)]

    def awaits_adoption(self) -> bool:
        """Whether rows of this shard may lie in parts that are not yet among `parts`."""
        return self._awaits_adoption

    def adopt(self, own_rows: OwnRows, input_rows: int) -> None:
        """After the scan: moves this shard's rows out of former parts, and into new `parts`."""
        if self._awaits_adoption:
            adoption.adopt(self, own_rows, input_rows)
            self._awaits_adoption = False

    def finish(self) -> None:
        """After the last commit of a run that has reached its end."""
        if not self._awaits_adoption:
            adoption.end_change(self)

    def new_part_name(self) -> str:
        return self.new_name(PART)

    def new_aside_name(self) -> str:
        return self.new_name(ASIDE)

    def add_record(self, write: Writer) -> None:
        self.replace(self.new_name(RECORD), write)

    def add_part(self, write: Writer) -> None:
        self.replace(self.new_part_name(), write)

    def add_aside(self, write: Writer) -> None:
        self.replace(self.new_aside_name(), write)

    def stage(self, write: Writer) -> str:
        """Writes a file out of readers' sight, and returns its name for `publish`."""
        staged = self.new_name(STAGED)
        self.replace(staged, write)
        return staged

    def drop_staged(self) -> None:
        for staged in self.own_files(STAGED):
            self.remove(staged)

    def set_aside(self, part: str) -> None:
        """Takes a part's rows out of the table, and keeps their answers."""
        self.publish(part, names.out_of_sight(part, ASIDE))

    def discard(self) -> None:
        """Deletes this shard's answers, the former ones, and any from other settings."""
        discarding.discard(self, self._agrees)
        self._awaits_adoption = False

    def write_report(self, text: str) -> None:
        """This shard's own. Without `shard`, that is report.json."""
        if not self._has_reported:
            # If N came back to theirs, they would pass for finished shards.
            former = filter(self.is_former, self.hidden_files(".json"))
            self.remove_all(name for name in former if _is_shards_report(name))
            self._has_reported = True
        self.write_bytes(self.fixed_name(REPORT, ".json"), text.encode())

    def write_total_report(self, content: bytes) -> None:
        self.write_bytes(TOTAL_REPORT, content)

    def close(self) -> None:
        try:
            if self.settings_digest:
                with suppress(RunError):  # left behind, it costs a sibling a short wait
                    self.remove_all([self.fixed_name(self.settings_digest, NOTE)])
        finally:
            self._lock.release()

    def _agrees(self, earlier: dict[str, Any]) -> bool:
        try:
            refuse_changes(self.shown, earlier, self._settings or earlier)
        except JobError:
            return False
        return True


def _is_shards_report(name: str) -> bool:
    return names.stem_of(name) == REPORT and name != TOTAL_REPORT


class DiskOutput(OutputFolder):
    def __init__(self, path: Path, shard: Shard) -> None:
        self._path = path.absolute()
        super().__init__(path, shard)
        (path / OWN).mkdir(parents=True, exist_ok=True)
        self._lock = DiskLock(self._path / OWN, shard, path)

    def _commit(self, name: str, write: Writer) -> None:
        # Not through fsspec, which syncs nothing, and whose commit copies from the temp folder.
        self.confirm_lock()
        unfinished = self.new_name(STAGED)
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
        self._lock = ObjectLock(self._filesystem, f"{self._root}/{OWN}", shard, self.shown)

    def _commit(self, name: str, write: Writer) -> None:
        buffer = io.BytesIO()
        write(buffer)
        self.confirm_lock()
        self._filesystem.pipe_file(f"{self._root}/{name}", buffer.getvalue())

    def _move(self, name: str, target: str) -> None:
        self.confirm_lock()
        self._filesystem.cp_file(f"{self._root}/{name}", f"{self._root}/{target}")
        self._remove(name)
