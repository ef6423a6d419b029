"""Keeps shards with different settings from running at once, before either has written a part."""

from mmbatch.jobs.output.locked_files import LockedFiles
from mmbatch.jobs.output.names import NOTE, owner_of, stem_of
from mmbatch.models.errors import JobError


def announce(folder: LockedFiles, digest: str) -> None:
    """Of two shards that write a note and then look, at least one sees the other's."""
    folder.write_bytes(folder.fixed_name(digest, NOTE), b"")
    for note in filter(folder.is_siblings, folder.hidden_files(NOTE)):
        if stem_of(note) == digest:
            continue
        sibling = owner_of(note)
        # A sibling that is started again removes the note of its killed run.
        if folder.is_alive(sibling) and folder.exists(note):
            raise JobError(
                f"Shard {sibling} is writing to {folder.shown} with other settings: another "
                "model, prompt, task or `keep`. Give every shard the same job."
            )
        folder.remove_all([note])
