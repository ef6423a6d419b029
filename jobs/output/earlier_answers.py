"""Reads what earlier runs answered, and refuses answers that come from other settings."""

from typing import Any

from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.parts import open_part
from mmbatch.jobs.spec.answer_settings import settings_by_task, shared_settings
from mmbatch.models.errors import JobError


def load_answers(folder: OutputFiles, ledger: Ledger, settings: dict[str, Any]) -> None:
    for path in folder.parts() + folder.parts_set_aside():
        with open_part(folder, path) as (footer, rows):
            if footer.answers:
                _refuse_changes(folder.shown, footer.settings, settings)
                pairs = (one for row in rows for one in zip(*row[1:], strict=True))
                ledger.learn(pair for pair in pairs if not pair[1].error)


def _refuse_changes(shown: str, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """Tasks may come and go. One that keeps its name must keep its settings."""
    if ("pooled" in earlier) != ("pooled" in now):
        held = "embeddings" if "pooled" in earlier else "answers"
        raise JobError(f"{shown} holds {held}. Choose another folder.")
    changes, cure = _changes(shared_settings(earlier), shared_settings(now), ""), ""
    before, after = settings_by_task(earlier), settings_by_task(now)
    for name in (name for name in after if name in before):
        own = [
            {key: value for key, value in one.items() if key not in shared_settings(one)}
            for one in (before[name], after[name])
        ]
        if lines := _changes(own[0], own[1], name and f"tasks.{name}."):
            changes, cure = changes + lines, name and " A task under a new name is simply added."
    if changes:
        listed = "\n".join(changes)
        raise JobError(
            f"The answers in {shown} come from other settings:\n{listed}\n"
            f"Choose another output, or pass --overwrite to discard them.{cure}"
        )


def _changes(earlier: dict[str, Any], now: dict[str, Any], prefix: str) -> list[str]:
    return [
        "  model: its weights, configuration or tokenizer differ"
        if name == "model"
        else f"  {prefix}{name}: was {_shown(earlier, name)}, is now {_shown(now, name)}"
        for name in sorted(earlier.keys() | now.keys())
        if earlier.get(name) != now.get(name)
    ]


def _shown(settings: dict[str, Any], name: str) -> str:
    return f"{settings[name]!r:.200}" if name in settings else "the default"
