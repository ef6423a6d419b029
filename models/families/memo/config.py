"""A stand-in for one of transformers' configurations, with the values that it resolved."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

Record = dict[str, Any]


class RememberedConfig:
    """What JSON can't hold, such as a method, comes from the original, which is then loaded."""

    def __init__(self, record: Record, original: Callable[[], Any]) -> None:
        self._record = record
        self._original = original
        vars(self).update(record["values"])
        for name, section in record["sections"].items():
            setattr(self, name, remembered_config(section, partial(self._of_original, name)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._record["others"]:
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'")
        return self._of_original(name)

    def get_text_config(self) -> Any:
        name = self._record["text"]
        if name is None:
            return self._original().get_text_config()
        return getattr(self, name) if name else self

    def standardize_rope_params(self) -> None:
        """transformers' RoPE functions call it. It was done before the record was made."""

    def _of_original(self, name: str) -> Any:
        return getattr(self._original(), name)


def remembered_config(record: Record, original: Callable[[], Any]) -> RememberedConfig:
    """Its class declares the keys that the original's does: a model ignores all others."""
    declared = dict.fromkeys(record["declared"])
    config: RememberedConfig = type(record["class"], (RememberedConfig,), declared)(
        record, original
    )
    return config


def config_record(config: Any) -> Record:
    """Of a model's configuration, or of its generation settings."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it would warn the user of each deprecated name that is read
    try:
        return _record_of(config)
    finally:
        logger.setLevel(level)


def _record_of(config: Any) -> Record:
    if getattr(config, "rope_parameters", None):
        config.standardize_rope_params()
    values = {}
    sections = {}
    others = []
    for name in sorted({*dir(config), *getattr(config, "attribute_map", ())}):
        if name.startswith("_"):
            continue
        try:
            value = getattr(config, name)
            if name in getattr(config, "sub_configs", ()) and value is not None:
                sections[name] = _record_of(value)
            elif json.loads(json.dumps(value)) == value:
                values[name] = value
            else:
                others.append(name)
        except Exception:  # a property may raise anything, and will again if it is asked for
            others.append(name)
    return {
        "class": type(config).__name__,
        "declared": [name for name in values if hasattr(type(config), name)],
        "values": values,
        "sections": sections,
        "others": others,
        "text": _text_section(config, list(sections)),
    }


def _text_section(config: Any, sections: list[str]) -> str | None:
    """The name of the text model's section, "" for the whole, or None if it is neither."""
    if not hasattr(config, "get_text_config"):
        return None
    text = config.get_text_config()
    for name in sections:
        if getattr(config, name) is text:
            return name
    return "" if text is config else None
