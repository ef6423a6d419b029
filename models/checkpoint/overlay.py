"""Lays an adapter's own tokenizer, template and processor over its base model's.

The result is a folder of links in the cache, which transformers reads like any model's.
"""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.errors import JobError
from mmbatch.models.nn.files.layout import read_json

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER = (
    *VOCABULARIES,
    TOKENIZER_CONFIG,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
TEMPLATE = "chat_template.jinja"
OLD_TEMPLATE = "chat_template.json"
PROCESSOR = "processor_config.json"
PROCESSOR_PARTS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor", "audio_processor"),
    "video_preprocessor_config.json": ("video_processor",),
}
OWN_FILES = (
    *TOKENIZER,
    TEMPLATE,
    OLD_TEMPLATE,
    PROCESSOR,
    *PROCESSOR_PARTS,
    "generation_config.json",
)


def own_files(adapter: Path) -> list[Path]:
    return [adapter / name for name in OWN_FILES if (adapter / name).is_file()]


def with_own_files(base: Path, adapter: Path) -> Path:
    """`base` itself, if the adapter has no such files."""
    own = {file.name: file for file in own_files(adapter)}
    if not own or adapter == base:
        return base
    links = {file.name: file for file in base.iterdir()}
    if any(name in own for name in VOCABULARIES):
        links = {name: file for name, file in links.items() if name not in TOKENIZER}
    links |= own

    texts = {}
    template = _chosen_template(base, adapter)
    if template:
        texts[TEMPLATE] = template
        links.pop(OLD_TEMPLATE, None)
    if PROCESSOR in links and PROCESSOR not in own:
        # transformers would prefer the parts in this file to the adapter's.
        settings = read_json(links[PROCESSOR])
        for name in PROCESSOR_PARTS.keys() & own.keys():
            for part in PROCESSOR_PARTS[name]:
                settings.pop(part, None)
        texts[PROCESSOR] = json.dumps(settings)
    try:
        return _write_folder(links, texts)
    except OSError as error:
        raise JobError(
            f"The adapter's tokenizer needs a folder in {cache_folder()}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a place that can be written."
        ) from error


def _chosen_template(base: Path, adapter: Path) -> str | None:
    """A tokenizer that was saved alone brings its own copy, which may be for text only."""
    of_base = _templates(base)
    of_adapter = [template for template in _templates(adapter) if template not in of_base]
    return next(iter(of_adapter + of_base), None)


def _templates(folder: Path) -> list[str]:
    """In transformers' order of preference."""
    found = [_template_in(folder / OLD_TEMPLATE)]
    if (folder / TEMPLATE).is_file():
        found.append((folder / TEMPLATE).read_text(encoding="utf-8"))
    found.append(_template_in(folder / TOKENIZER_CONFIG))
    return [template for template in found if template]


def _template_in(file: Path) -> str | None:
    if not file.is_file():
        return None
    template = read_json(file).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return str(template) if template else None


def _write_folder(links: dict[str, Path], texts: dict[str, str]) -> Path:
    description = json.dumps([links, texts], sort_keys=True, default=str)
    folder = cache_folder() / "adapted-1" / blake3(description.encode()).hexdigest()[:32]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "draft"
        draft.mkdir()
        for name in links.keys() - texts.keys():
            (draft / name).symlink_to(links[name])
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
        with suppress(OSError):  # another process was first
            os.rename(draft, folder)
    return folder
