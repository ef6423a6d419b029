"""Reads an output's report.json."""

import json
from typing import Any

from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.names import TOTAL_REPORT
from mmbatch.jobs.run.shard_reports import total_of
from mmbatch.jobs.run.stats import REPORT_VERSION
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, cause_of


def read_report(folder: OutputFiles) -> dict[str, Any]:
    """Shards are added up anew, since the last may have been killed before it wrote the sum."""
    try:
        report = dict(json.loads(folder.read(TOTAL_REPORT)))
        version = int(report["format"])
    except Exception as error:  # each filesystem has errors of its own
        raise JobError(
            f"{folder.shown} has no {TOTAL_REPORT} that can be read. Give the output of a run "
            f"that has begun to answer. {without_secrets(cause_of(error))}"
        ) from error
    if version > REPORT_VERSION:
        raise JobError(f"A newer mmbatch wrote {folder.shown} (format {version}). Upgrade.")
    if "shards" in report:
        return total_of(folder, len(report["shards"])) or report
    return report
