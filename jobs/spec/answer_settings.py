"""Takes apart a job's `answer_settings`, which request hashes and parts' footers are made of."""

from typing import Any

SHARED_KEYS = ("model", "processor", "precision", "image", "video", "audio")


def shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a job's `answer_settings` that holds for all its tasks."""
    return {name: value for name, value in settings.items() if name in SHARED_KEYS}


def settings_by_task(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's, as a job of that task alone has them. So a task's name is in no hash."""
    if "tasks" not in settings:
        return {"": settings}
    by_task = {}
    for name, own in settings["tasks"].items():
        merged = shared_settings(settings) | own
        by_task[name] = {key: value for key, value in merged.items() if value is not None}
    return by_task


def differences(shared: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """What a task with a model of its own notes. None puts a key back to its default."""
    return {key: shared.get(key) for key in SHARED_KEYS if shared.get(key) != base.get(key)}
