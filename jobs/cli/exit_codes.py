"""What a command's exit code tells a scheduler."""

import sys
from typing import Any

BROKE_OFF = 1
REFUSED = 2
ROWS_FAILED = 3


def exit_if_rows_failed(report: dict[str, Any], allow_failed: float) -> None:
    if report["rows_failed"] and report["rows_failed"] / report["rows"] > allow_failed:
        sys.exit(ROWS_FAILED)
