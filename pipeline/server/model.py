"""A served model, in the place of a checkpoint. All that is known of it is its name."""

from dataclasses import dataclass
from pathlib import Path

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.checkpoint.source import Source
from mmbatch.models.families import FamilyEntry
from mmbatch.pipeline.media.sniff import MODALITIES
from mmbatch.pipeline.server_settings import ServerSettings


@dataclass(frozen=True, kw_only=True)
class ServedModel(Checkpoint):
    """It has no files, so its `folder` is never read."""

    identity: str

    def fingerprint(self) -> str:
        return self.identity

    def former_fingerprint(self) -> None:
        """The first release had no servers."""


def served_model(name: str, settings: ServerSettings) -> ServedModel:
    """Its fingerprint is the name, with those of the server's keys that change what it is asked."""
    identity = name
    if settings.transcribes(name):
        family = FamilyEntry(name, "", ("audio",), transcribes=True)
        identity += " (transcriptions)"
    else:
        family = FamilyEntry(name, "", MODALITIES)
        if settings.video == "frames":
            identity += " (video as frames)"
    return ServedModel(Path(), family, Source("model", name, None, Path()), identity=identity)
