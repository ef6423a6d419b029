"""Adds up what a report says of steps and cascades, over tasks and over shards."""

from collections import Counter, defaultdict
from typing import Any

Report = dict[str, Any]
COUNTS = ("sampled", "escalated", "cheap", "full")


def sum_of_cascades(cascades: list[Report]) -> Report:
    """Of the other figures, it gives the highest."""
    total: Report = {}
    by_task = defaultdict(list)
    for key in cascades[0].keys() - {"tasks"}:
        values = [cascade[key] for cascade in cascades if cascade[key] is not None]
        total[key] = sum(values) if key in COUNTS else max(values, default=None)
    for cascade in cascades:
        for name, of_task in cascade.get("tasks", {}).items():
            by_task[name].append(of_task)
    if by_task:
        total["tasks"] = {name: sum_of_cascades(some) for name, some in by_task.items()}
    return {key: total[key] for key in sorted(total)}


def sum_of_shards(reports: list[Report]) -> Report:
    total: Report = {}
    cascades = [report["cascade"] for report in reports if "cascade" in report]
    if cascades:
        total["cascade"] = sum_of_cascades(cascades)
    skipped: Counter[str] = Counter()
    for report in reports:
        skipped.update(report.get("skipped", {}))
    if skipped:
        total["skipped"] = dict(skipped)
    return total
