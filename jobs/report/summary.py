"""What the commands print: a run's closing summary, and a plan."""

from itertools import islice
from typing import Any

MOST_MATRIX_SIDE = 8


def summarise(report: dict[str, Any], verb: str = "answered") -> str:
    seconds = report["seconds"]
    hardware = f" on {report['device']} in {report['precision']}" if report["device"] else ""
    lines = [
        f"Rows:    {report['rows']:,} in all; {report['rows_answered']:,} {verb}, "
        f"{report['rows_reused']:,} reused from earlier runs, {report['rows_failed']:,} failed",
        *_work(report, f"{report['media_encoded']:,} encoded", "computed"),
        f"Time:    {seconds['total']:.1f} s{hardware}, {seconds['startup']:.1f} s to start",
    ]
    for name, score in scores_by_task(report).items():
        lines += _accuracy(name, score)
    return "\n".join(lines + _errors(report, "Failed: "))


def summarise_plan(plan: dict[str, Any]) -> str:
    seconds = plan["estimated_seconds"]
    time = (
        "unknown until this model has done such work here; a run with --limit 20 is enough"
        if seconds is None
        else f"about {duration(seconds)}, at the rates of earlier runs"
    )
    lines = [
        f"Rows:    {plan['rows']:,} in all; {plan['rows_to_answer']:,} to answer, "
        f"{plan['rows_reused']:,} reused from earlier runs, {plan['rows_failed']:,} would fail",
        *_work(plan, f"{plan['media_to_encode']:,} to encode", "to compute"),
        f"Time:    {time}",
        *_errors(plan, "Refused:"),
        *(f"Advice:  {advice}" for advice in plan["advice"]),
    ]
    for name, prompt in plan.get("first_prompts", {"": plan["first_prompt"]}).items():
        if prompt:
            lines += ["", f"First prompt{name and f' of {name}'}:", _printable(prompt)]
    return "\n".join(lines)


def scores_by_task(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict(report.get("tasks", {"": report})) if "accuracy" in report else {}


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _work(counts: dict[str, Any], encoded: str, computed: str) -> list[str]:
    lines = []
    if items := counts["media_items"]:
        lines.append(
            f"Media:   {items:,} items, {counts['media_unique']:,} distinct; "
            f"{counts['store_hits']:,} found in the store, {encoded}"
        )
    if tokens := counts["prompt_tokens"]:
        generated = (
            f"{counts['output_tokens']:,} generated"
            if "output_tokens" in counts
            else f"at most {counts['most_output_tokens']:,} to generate"
        )
        lines.append(
            f"Prompts: {tokens:,} tokens, {counts['prefill_tokens']:,} {computed} "
            f"({max(0, 1 - counts['prefill_tokens'] / tokens):.0%} saved); {generated}"
        )
    return lines


def _accuracy(task: str, score: dict[str, Any]) -> list[str]:
    start = f"Labels:  {task and f'{task}: '}"
    if not score["labelled"]:
        return [f"{start}no answered row has one, so there is no accuracy"]
    lines = [
        f"{start}accuracy {score['accuracy']:.1%} ({score['right']:,} of {score['labelled']:,})"
    ]
    if 0 < len(matrix := score.get("confusion_matrix", {})) <= MOST_MATRIX_SIDE:
        answers = list(dict.fromkeys(answer for row in matrix.values() for answer in row))
        table = [["label \\ answer", *answers]]
        table += [
            [label, *(f"{row.get(a, 0):,}" for a in answers)] for label, row in matrix.items()
        ]
        lines += [
            f"{'':9}{_printable(first):16.16}" + "".join(f" {cell:>9.9}" for cell in cells)
            for first, *cells in table
        ]
    return lines


def _errors(counts: dict[str, Any], title: str) -> list[str]:
    commonest = islice(counts["errors"].items(), 3)
    return [f"{title} {count:,} x {_printable(error)}" for error, count in commonest]


def _printable(text: str) -> str:
    """A cell's escape codes must not reach the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
