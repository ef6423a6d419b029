"""Each shard keeps a report of its own. report.json is their sum."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from mmbatch.jobs.output.folder import OutputFiles, OutputFolder
from mmbatch.jobs.run.accuracy import MISTAKES_KEPT
from mmbatch.jobs.run.stats import COUNTS, ERRORS_KEPT, REPORT_VERSION
from mmbatch.jobs.run.steps.summing import sum_of_shards
from mmbatch.models.errors import RunError

Report = dict[str, Any]
SUMMED = (*COUNTS, "replicas", "decode_workers")
NEEDED = {*COUNTS, "job", "seconds", "errors", "running", "updated", "settings_digest"}
STAGES = ("scan", "decode", "encode", "generate", "commit")
LISTED = ("rows", "rows_failed", "seconds_left", "updated")
"""What the sum tells of each shard."""


class TotalReport:
    """Any shard writes the sum. None waits for another."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self._last_seen = b""

    def refresh(self) -> None:
        """Only if no sibling has done so since the last time, since it reads N files."""
        content = self._folder.total_report()
        if self._last_seen and content != self._last_seen:
            self._last_seen = content
        else:
            self.write()

    def write(self) -> Report:
        """A sibling may end meanwhile, and this older sum must not stay in place of its last."""
        shard_count = self._folder.shard.total
        total = total_of(self._folder, shard_count)
        while total:
            self._last_seen = (json.dumps(total, indent=2) + "\n").encode()
            self._folder.write_total_report(self._last_seen)
            written = total
            total = total_of(self._folder, shard_count)
            if _ends(total) == _ends(written):
                return written
        raise RunError(f"The shards' reports have been deleted from {self._folder.shown}.")


def total_of(folder: OutputFiles, shard_count: int) -> Report:
    """Empty if no shard has a report. A damaged one, or a newer release's, counts as missing."""
    reports = {}
    for number, content in sorted(folder.shard_reports(shard_count).items()):
        with suppress(ValueError, TypeError):
            report = dict(json.loads(content))
            if report.get("format") == REPORT_VERSION and report.keys() >= NEEDED:
                reports[number] = report
    return add_up(reports, shard_count) if reports else {}


def add_up(by_number: dict[int, Report], shard_count: int) -> Report:
    reports = list(by_number.values())
    newest = max(reports, key=lambda report: report["updated"])
    total = newest | {"job": newest["job"] | {"shard": None}}
    del total["settings_digest"]
    for key in SUMMED:
        total[key] = sum(report.get(key, 0) for report in reports)
    total["input_rows"] = max(report["input_rows"] for report in reports)
    total["errors"] = _errors(reports)
    total["seconds"] = _seconds(reports)
    total["store_size_needed"] = max(report["store_size_needed"] for report in reports)
    total["store_too_small"] = any(report["store_too_small"] for report in reports)
    total |= _of_the_slowest(reports)
    total |= sum_of_shards(reports)
    total |= _scores([report for report in reports if "accuracy" in report])

    shards = _shards(by_number, shard_count, newest)
    unfinished = [shard["shard"] for shard in shards if shard["state"] != "finished"]
    total["finished"] = not unfinished
    total |= _outlook(reports, shards)
    total["shards_unfinished"] = unfinished
    total["shards"] = shards
    return total


def _shards(by_number: dict[int, Report], shard_count: int, newest: Report) -> list[Report]:
    scanned = [report for report in by_number.values() if report["scan_finished"]]
    last_scan = max(scanned, key=lambda report: report["updated"], default=newest)
    shards = []
    for number in range(shard_count):
        report = by_number.get(number, {})
        shard = {"shard": number, "state": _state(report, newest, last_scan)}
        shards.append(shard | {key: report.get(key) for key in LISTED})
    return shards


def _state(report: Report, newest: Report, last_scan: Report) -> str:
    if not report:
        return "not started"
    if report["running"]:
        return "running"
    if not report["finished"]:
        return "broke off"
    has_other_settings = report["settings_digest"] != newest["settings_digest"]
    if has_other_settings or report["input_rows"] != last_scan["input_rows"]:
        return "outdated"
    return "finished"


def _ends(total: Report) -> list[Report]:
    return [shard for shard in total.get("shards", []) if shard["state"] != "running"]


def _outlook(reports: list[Report], shards: list[Report]) -> Report:
    """What is left is known only if every shard is at work or has finished."""
    running = [report for report in reports if report["running"]]
    rates = [report["rows_per_second"] for report in running or reports]
    rows_left = [report["rows_left"] for report in reports]
    seconds_left = [report["seconds_left"] for report in reports]
    is_known = all(shard["state"] in ("running", "finished") for shard in shards)
    return {
        "running": bool(running),
        "scan_finished": is_known and all(report["scan_finished"] for report in reports),
        "rows_per_second": round(sum(filter(None, rates)), 3) or None,
        "rows_left": sum(rows_left) if is_known and None not in rows_left else None,
        "seconds_left": max(seconds_left) if is_known and None not in seconds_left else None,
    }


def _errors(reports: list[Report]) -> dict[str, int]:
    errors: Counter[str] = Counter()
    for report in reports:
        errors.update(report["errors"])
    return dict(errors.most_common(ERRORS_KEPT))


def _seconds(reports: list[Report]) -> dict[str, float | None]:
    """Time at work adds up, as it does over a run's workers. Time on the clock does not."""
    each = [report["seconds"] for report in reports]
    seconds = {key: max(one[key] for one in each) for key in ("total", "startup")}
    for stage in STAGES:
        seconds[stage] = round(sum(one[stage] for one in each), 3)
    commits = [one["first_commit"] for one in each if one["first_commit"] is not None]
    seconds["first_commit"] = min(commits, default=None)
    return seconds


def _of_the_slowest(reports: list[Report]) -> Report:
    """A shard that had nothing to do has loaded no model, and says nothing of the hardware."""
    slowest = max(reports, key=lambda report: (bool(report["device"]), report["seconds"]["total"]))
    keys = ("bottleneck", "backend", "device", "precision", "kernels")
    return {key: slowest[key] for key in keys if key in slowest}


def _scores(scores: list[Report]) -> Report:
    """The keys on accuracy, of whole reports or of one of their tasks."""
    if not scores:
        return {}
    labelled = sum(score["labelled"] for score in scores)
    right = sum(score["right"] for score in scores)
    accuracy = right / labelled if labelled else None
    total: Report = {"accuracy": accuracy, "labelled": labelled, "right": right}
    mistakes = []
    matrix: dict[str, Counter[str]] = defaultdict(Counter)
    by_task = defaultdict(list)
    for score in scores:
        mistakes += score.get("mistakes", [])
        for label, counts in score.get("confusion_matrix", {}).items():
            matrix[label].update(counts)
        for name, task_score in score.get("tasks", {}).items():
            by_task[name].append(task_score)
    if by_task:
        return total | {"tasks": {name: _scores(some) for name, some in by_task.items()}}
    if any("confusion_matrix" in score for score in scores):
        total["confusion_matrix"] = {label: dict(counts) for label, counts in matrix.items()}
    mistakes.sort(key=lambda mistake: mistake["row_index"])
    return total | {"mistakes": mistakes[:MISTAKES_KEPT]}
