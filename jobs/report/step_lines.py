"""Puts into words what a report or a plan holds on steps and cascades."""

import json
from typing import Any

Report = dict[str, Any]


def model_names(report: Report) -> str:
    job = report["job"]
    tasks = job.get("tasks") or {"": {}}
    return ", ".join(dict.fromkeys(task.get("model") or job["model"] for task in tasks.values()))


def step_lines(plan: Report) -> list[str]:
    steps = plan.get("steps", [])
    lines = []
    for step in steps:
        line = f"{step['task']}, on {step['model']}"
        if step["after"]:
            line += f", after {' and '.join(step['after'])}"
        if step["when"]:
            line += f", when {json.dumps(step['when'], ensure_ascii=False)}"
        if step["cascade"]:
            line += f", first cheaply on {step['cascade']}"
        lines.append(line)
    if any(step["after"] or step["cascade"] for step in steps):
        lines.append("Each is counted in full for every row, without the answers in its prompt.")
    return lines


def skipped_lines(report: Report) -> list[str]:
    return [
        f"{name} in {count:,} of {report['rows']:,} rows ({count / report['rows']:.0%})"
        for name, count in report.get("skipped", {}).items()
        if count
    ]


def cascade_lines(report: Report) -> list[str]:
    if "cascade" not in report:
        return []
    by_task = report["cascade"].get("tasks", {"": report["cascade"]})
    return [f"{name}: " * bool(name) + _outcome(cascade) for name, cascade in by_task.items()]


def _outcome(cascade: Report) -> str:
    sampled = f"{cascade['sampled']:,} asked both ways"
    if cascade["rows_lacking"]:
        return (
            f"{sampled}. For {100 * cascade['agreement']:g}% agreement the sample needs "
            f"{cascade['rows_lacking']:,} more rows, so all have their full answers."
        )
    if cascade["threshold"] is None:
        return (
            f"{sampled}. It does not pay, so rows are asked in full: to agree often enough, the "
            f"two stages would take {cascade['cost']:.0%} of that work."
        )
    return (
        f"{cascade['cheap']:,} answered cheaply, {cascade['escalated']:,} asked again in full, "
        f"{sampled}. With its threshold of {cascade['threshold']:.3f}, a row takes about "
        f"{cascade['cost']:.0%} of the work."
    )
