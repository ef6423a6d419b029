"""The closing summary: what was answered, and what work was saved."""

from itertools import islice
from typing import Any


def summarise(report: dict[str, Any], verb: str = "answered") -> str:
    seconds = report["seconds"]
    hardware = f" on {report['device']} in {report['precision']}" if report["device"] else ""
    lines = [
        f"Rows:    {report['rows']:,} in all; {report['rows_answered']:,} {verb}, "
        f"{report['rows_reused']:,} reused from earlier runs, {report['rows_failed']:,} failed"
    ]
    if items := report["media_items"]:
        lines.append(
            f"Media:   {items:,} items, {report['media_unique']:,} distinct; "
            f"{report['store_hits']:,} found in the store, {report['media_encoded']:,} encoded"
        )
    if tokens := report["prompt_tokens"]:
        lines.append(
            f"Prompts: {tokens:,} tokens, {report['prefill_tokens']:,} computed "
            f"({max(0, 1 - report['prefill_tokens'] / tokens):.0%} saved); "
            f"{report['output_tokens']:,} generated"
        )
    lines.append(
        f"Time:    {seconds['total']:.1f} s{hardware}, {seconds['startup']:.1f} s to start"
    )
    lines += [f"Failed:  {n:,} x {error}" for error, n in islice(report["errors"].items(), 3)]
    return "\n".join(lines)
