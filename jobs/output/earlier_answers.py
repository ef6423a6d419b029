"""Reads what earlier runs answered, and refuses answers that come from other settings."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import AnsweredRow, Ledger
from mmbatch.jobs.output.parts import open_part
from mmbatch.jobs.spec.answer_settings import settings_by_task, shared_settings
from mmbatch.models.checkpoint import BEFORE_ADAPTER
from mmbatch.models.errors import JobError
from mmbatch.pipeline.request import Answer, RequestHash


def load_answers(folder: OutputFiles, ledger: Ledger, settings: dict[str, Any]) -> None:
    if folder.is_discarded():
        return
    for path in folder.parts() + folder.parts_set_aside():
        with open_part(folder, path) as (footer, rows):
            if footer.answers:
                _refuse_changes(folder.shown, footer.settings, settings)
                ledger.learn(_successful_answers(rows))


def fingerprint_to_go_on_with(
    folder: OutputFiles, fingerprint: str, former: Callable[[], str | None]
) -> str:
    """An output of the first release keeps that release's fingerprint, and so its request hashes.

    `former` gives that one. It may be costly, so it is asked only where a footer differs.
    """
    if folder.is_discarded():
        return fingerprint
    for path in folder.parts() + folder.parts_set_aside():
        with open_part(folder, path) as (footer, _):
            if not footer.answers:
                continue
            earlier = str(footer.settings.get("model"))
        if earlier != fingerprint and BEFORE_ADAPTER not in earlier and earlier == former():
            return earlier
        break
    return fingerprint


def may_hold_answers(folder: OutputFiles) -> bool:
    """A part that is damaged, or from a newer release, may."""
    for path in folder.parts() + folder.parts_set_aside():
        try:
            with open_part(folder, path) as (footer, _):
                if footer.answers:
                    return True
        except JobError:
            return True
    return False


def _successful_answers(rows: Iterable[AnsweredRow]) -> Iterator[tuple[RequestHash, Answer]]:
    for row in rows:
        for request, answer in zip(row.requests, row.answers, strict=True):
            if not answer.error:
                yield request, answer


def _refuse_changes(output: str, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """Tasks may come and go. One that keeps its name must keep its settings."""
    if ("pooled" in earlier) != ("pooled" in now):
        contents = "embeddings" if "pooled" in earlier else "answers"
        raise JobError(f"{output} holds {contents}. Choose another folder.")
    changes = _changes(shared_settings(earlier), shared_settings(now), prefix="")
    advice = "Choose another output, or pass --overwrite to discard them."
    named_task_changed = False
    earlier_tasks = settings_by_task(earlier)
    for name, settings in settings_by_task(now).items():
        if name not in earlier_tasks:
            continue
        prefix = f"tasks.{name}." if name else ""
        task_changes = _changes(_unshared(earlier_tasks[name]), _unshared(settings), prefix)
        changes += task_changes
        if name and task_changes:
            named_task_changed = True
    if named_task_changed:
        advice += " A task under a new name is simply added."
    if changes:
        listed = "\n".join(changes)
        raise JobError(f"The answers in {output} come from other settings:\n{listed}\n{advice}")


def _unshared(settings: dict[str, Any]) -> dict[str, Any]:
    shared = shared_settings(settings)
    return {key: value for key, value in settings.items() if key not in shared}


def _changes(earlier: dict[str, Any], now: dict[str, Any], prefix: str) -> list[str]:
    lines = []
    for key in sorted(earlier.keys() | now.keys()):
        if earlier.get(key) == now.get(key):
            continue
        if key == "model":
            lines += _model_changes(str(earlier.get(key)), str(now.get(key)))
        else:
            lines.append(f"  {prefix}{key}: was {_shown(earlier, key)}, is now {_shown(now, key)}")
    return lines


def _model_changes(earlier: str, now: str) -> list[str]:
    earlier_model, _, earlier_adapter = earlier.partition(BEFORE_ADAPTER)
    model, _, adapter = now.partition(BEFORE_ADAPTER)
    lines = []
    if earlier_model != model:
        lines.append("  model: its weights, configuration or tokenizer differ")
    if earlier_adapter != adapter:
        lines.append("  adapter: it was added, removed or changed")
    return lines


def _shown(settings: dict[str, Any], key: str) -> str:
    if key not in settings:
        return "the default"
    return f"{settings[key]!r:.200}"
