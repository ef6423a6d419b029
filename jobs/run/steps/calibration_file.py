"""Keeps each cascade's calibration with the output, so that its threshold survives the run."""

import json
import logging
from dataclasses import asdict
from typing import Any

from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.run.steps.threshold import Calibration, Trial
from mmbatch.models.errors import JobError

CALIBRATION_VERSION = 1
logger = logging.getLogger("mmbatch")


class CalibrationFile:
    """Each shard has one. Calibrations go by the hash of their task's settings."""

    def __init__(self, folder: OutputFolder, *, overwrite: bool) -> None:
        self._folder = folder
        self._name = folder.fixed_name("cascade", ".json")
        self._calibrations: dict[str, Calibration] = {}
        if not overwrite and folder.exists(self._name):
            with folder.failing_clearly("read"):
                content = folder.read(self._name)
            self._read(content)

    def of_task(self, settings_hash: bytes, agreement: float) -> Calibration:
        return self._calibrations.setdefault(settings_hash.hex(), Calibration(agreement))

    def save(self) -> None:
        tasks = {key: asdict(calibration) for key, calibration in self._calibrations.items()}
        record = {"version": CALIBRATION_VERSION, "tasks": tasks}
        self._folder.write_bytes(self._name, json.dumps(record).encode())

    def _read(self, content: bytes) -> None:
        try:
            record = json.loads(content)
            version = record["version"]
            if version == CALIBRATION_VERSION:
                self._calibrations = {key: _of(one) for key, one in record["tasks"].items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            logger.warning("%s is damaged, so the cascade is sampled anew.", self._name)
            return
        if version != CALIBRATION_VERSION:
            shown = self._folder.shown
            raise JobError(f"A newer mmbatch wrote {shown} (cascade format {version}). Upgrade.")


def _of(record: dict[str, Any]) -> Calibration:
    record["trials"] = [Trial(*trial) for trial in record["trials"]]
    return Calibration(**record)
