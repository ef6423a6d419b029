"""Which settings may differ from those of an output's answers, and which refuse the job."""

import shlex
from collections.abc import Collection
from typing import Any

from mmbatch.jobs.spec.answer_settings import settings_by_task, shared_settings
from mmbatch.models.checkpoint import BEFORE_ADAPTER
from mmbatch.models.errors import JobError
from mmbatch.pipeline.settings import Sampling

DEFAULT_MAX_TOKENS = Sampling().max_tokens


def max_tokens_of(task: dict[str, Any]) -> int:
    return int(task.get("max_tokens", DEFAULT_MAX_TOKENS))


def with_max_tokens(task: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """A task's settings as a job with that `max_tokens` has them."""
    changed = task | {"max_tokens": max_tokens}
    if max_tokens == DEFAULT_MAX_TOKENS:
        del changed["max_tokens"]
    return changed


def raised_from(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, int]:
    """The earlier `max_tokens` of each task that now has a higher one."""
    tasks = settings_by_task(now)
    raised = {}
    for name, former in settings_by_task(earlier).items():
        if name in tasks and max_tokens_of(former) < max_tokens_of(tasks[name]):
            raised[name] = max_tokens_of(former)
    return raised


def refuse_changes(
    output: str, earlier: dict[str, Any], now: dict[str, Any], redone: Collection[str] = ()
) -> None:
    """Tasks may come and go. One that keeps its name must keep its settings, unless it is `redone`.

    Only `max_tokens` may rise.
    """
    if ("pooled" in earlier) != ("pooled" in now):
        contents = "embeddings" if "pooled" in earlier else "answers"
        raise JobError(f"{output} holds {contents}. Choose another folder.")
    # With `redone`, a shared key may change if no other task takes it.
    shared = [] if redone else _changes(shared_settings(earlier), shared_settings(now))
    changes = [f"  {change}" for change in shared]
    advice = "Choose another output, or pass --overwrite to discard them."
    changed_tasks = []
    cap_is_lower = False
    earlier_tasks = settings_by_task(earlier)
    for name, settings in settings_by_task(now).items():
        if name not in earlier_tasks or name in redone:
            continue
        prefix = f"tasks.{name}." if name else ""
        former = earlier_tasks[name]
        if max_tokens_of(former) < max_tokens_of(settings):
            former = with_max_tokens(former, max_tokens_of(settings))
        elif max_tokens_of(former) > max_tokens_of(settings):
            cap_is_lower = True
        task_changes = _changes(former, settings)
        changes += [f"  {prefix}{change}" for change in task_changes if change not in shared]
        if task_changes:
            changed_tasks.append(name)
    if changed_tasks:
        flags = " ".join(f"--redo {shlex.quote(name or 'response')}" for name in changed_tasks)
        advice += f" To answer again what has changed, and set the old answers aside, pass {flags}."
    if any(changed_tasks):
        advice += " A task under a new name is simply added."
    if cap_is_lower:
        advice += " `max_tokens` may be raised, but not lowered."
    if changes:
        listed = "\n".join(changes)
        raise JobError(f"The answers in {output} come from other settings:\n{listed}\n{advice}")


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    lines = []
    for key in sorted(earlier.keys() | now.keys()):
        if earlier.get(key) == now.get(key):
            continue
        if key == "model":
            lines += _model_changes(str(earlier.get(key)), str(now.get(key)))
        else:
            lines.append(f"{key}: was {_shown(earlier, key)}, is now {_shown(now, key)}")
    return lines


def _model_changes(earlier: str, now: str) -> list[str]:
    earlier_model, _, earlier_adapter = earlier.partition(BEFORE_ADAPTER)
    model, _, adapter = now.partition(BEFORE_ADAPTER)
    lines = []
    if earlier_model != model:
        lines.append("model: its weights, configuration or tokenizer differ")
    if earlier_adapter != adapter:
        lines.append("adapter: it was added, removed or changed")
    return lines


def _shown(settings: dict[str, Any], key: str) -> str:
    if key not in settings:
        return "the default"
    return f"{settings[key]!r:.200}"
