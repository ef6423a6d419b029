"""Finds a model's files and fingerprints them, without importing torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from mmbatch.models.checkpoint import hashes, overlay
from mmbatch.models.checkpoint.source import Source, find_source
from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families import FamilyEntry, family_entry
from mmbatch.models.nn.files import quantisation
from mmbatch.models.nn.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFiles
from mmbatch.models.nn.files.layout import INDEX, WHOLE, read_json, weight_files

SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".model")
MODEL_SUFFIXES = (".safetensors", *SETTINGS_SUFFIXES)
BEFORE_ADAPTER = "+"  # in a fingerprint
logger = logging.getLogger("mmbatch")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # for transformers to read: the model's files, with an adapter's own tokenizer
    family: FamilyEntry
    source: Source
    adapter: Source | None = None

    @property
    def adapter_folder(self) -> Path | None:
        return self.adapter.folder if self.adapter else None

    def engine_obstacle(self) -> str | None:
        """Why the engine can't run this model, as far as its files show."""
        return quantisation.obstacle(self.folder)

    def fingerprint(self) -> str:
        """A hash of the weights, configuration and tokenizer: their content, not their place."""
        of_model = hashes.of_files(self.source.folder, self._used_files())
        if not self.adapter:
            return of_model
        folder = self.adapter.folder
        files = [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS, *overlay.own_files(folder)]
        return of_model + BEFORE_ADAPTER + hashes.of_files(folder, files)

    def encoder_fingerprint(self, fingerprint: str) -> str:
        """The part of this checkpoint's `fingerprint` that shapes items' embeddings and layouts."""
        if not self.adapter or AdapterFiles(self.adapter.folder).changes_encoder():
            return fingerprint
        if self.folder != self.source.folder and not self._lays_out_as_base():
            return fingerprint
        return fingerprint.partition(BEFORE_ADAPTER)[0]

    def former_fingerprint(self) -> str | None:
        """The first release's, which covers unused weights too. It may have to download them."""
        if self.adapter:
            return None
        if not self.source.commit:
            return hashes.of_files(self.source.folder, self._all_files())

        def with_unused_weights() -> str:
            logger.warning("To match the earlier answers, all of the model's files are checked.")
            self.source.fetch(["*.safetensors"])
            return hashes.of_files(self.source.folder, self._all_files())

        try:
            return hashes.remembered(self.source.name, self.source.commit, with_unused_weights)
        except JobError as error:
            logger.warning("%s", error)
            return None

    def _all_files(self) -> list[Path]:
        files = list(self.source.folder.glob("*"))
        for subfolder in self.family.subfolders:
            files += (self.source.folder / subfolder).glob("*")
        return [file for file in files if file.suffix in MODEL_SUFFIXES and file.is_file()]

    def _used_files(self) -> list[Path]:
        folder = self.source.folder
        used = weight_files(folder)
        if used != [folder / WHOLE]:
            used.append(folder / INDEX)
        for file in self._all_files():
            is_of_weights = file.suffix == ".safetensors" or ".index." in file.name
            if file.parent != folder or not is_of_weights:
                used.append(file)
        return used

    def _lays_out_as_base(self) -> bool:
        """An adapter's tokenizer and processor are mostly the base's, saved again."""
        if self.engine_obstacle() or self.family.is_generic or not self.family.modalities:
            return False
        family_class = self.family.family_class()
        base = family_class(self.source.folder, {})
        return base.layout_settings() == family_class(self.folder, {}).layout_settings()


def find_checkpoint(
    model: str,
    revision: str | None = None,
    adapter: str | None = None,
    adapter_revision: str | None = None,
) -> Checkpoint:
    """`model` and `adapter` are folders, or names on the hub, downloaded if need be."""
    source = _find_model(model, revision)
    if _is_adapter(source):
        if adapter:
            raise JobError(f"The model {model} is an adapter too. Set `model` to a whole model.")
        lora = _find_adapter(model, source.commit)
        checkpoint = _base_of(lora)
    elif adapter:
        lora = _find_adapter(adapter, adapter_revision)
        checkpoint = _with_weights(source)
    else:
        if (source.folder / ADAPTER_CONFIG).exists():
            logger.warning(
                "The model %s has an adapter beside its weights, which may hold it already. "
                "It is applied only if `adapter` names it too.",
                model,
            )
        return _with_weights(source)
    obstacle = quantisation.obstacle(checkpoint.folder)
    if obstacle:
        raise JobError(
            f"The adapter can't be merged into {checkpoint.source.name}: {obstacle}. Set `model` "
            f"to its version with float weights, and `adapter` to {lora.name}."
        )
    folder = overlay.with_own_files(checkpoint.folder, lora.folder)
    return replace(checkpoint, folder=folder, adapter=lora)


def family_of(model: str, revision: str | None) -> FamilyEntry:
    """It downloads no weights."""
    return _read_family(_find_model(model, revision))


def _find_model(model: str, revision: str | None) -> Source:
    """The configuration comes first, so that an unsupported model costs no large download."""
    return find_source("model", model, revision, ["config.json", ADAPTER_CONFIG, INDEX])


def _is_adapter(source: Source) -> bool:
    """A trainer may leave the base's config.json beside an adapter."""
    folder = source.folder
    if not (folder / ADAPTER_CONFIG).exists():
        return False
    source.fetch([WHOLE, ADAPTER_CONFIG])
    return not ((folder / WHOLE).exists() or (folder / INDEX).exists())


def _find_adapter(name: str, revision: str | None) -> Source:
    patterns = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *overlay.OWN_FILES]
    source = find_source("adapter", name, revision, patterns)
    AdapterFiles(source.folder)  # refuses what can't be applied
    return source


def _base_of(adapter: Source) -> Checkpoint:
    config = AdapterFiles(adapter.folder).config
    name = config.base_model_name_or_path
    cure = f"Set `model` to its base model, and `adapter` to {adapter.name}."
    if not name:
        raise JobError(f"The adapter {adapter.name} names no base model. {cure}")
    try:
        return _with_weights(_find_model(name, config.revision))
    except JobError as error:
        raise JobError(
            f"The adapter's base model, {name}, can't be used. {cure}\n{error}"
        ) from error


def _with_weights(source: Source) -> Checkpoint:
    """Fetches the weights that are used. A repository may hold them in several forms."""
    folder = source.folder
    family = _read_family(source)
    source.fetch([WHOLE, *(f"*{suffix}" for suffix in SETTINGS_SUFFIXES)])
    if not ((folder / WHOLE).exists() or (folder / INDEX).exists()):
        raise JobError(
            f"The model {source.name} has no .safetensors weights, as {WHOLE} or with {INDEX}. "
            "Save it in that format."
        )
    missing = [file for file in weight_files(folder) if not file.is_file()]
    source.fetch_files(missing)
    for file in missing:
        if not file.is_file():
            raise JobError(f"The model {source.name} lacks {file.name}, which its index names.")
    for name in family.subfolders:
        source.fetch([f"{name}/*{suffix}" for suffix in MODEL_SUFFIXES])
    note = quantisation.memory_note(folder)
    if note:
        logger.warning("%s", note)
    return Checkpoint(folder, family, source)


def _read_family(source: Source) -> FamilyEntry:
    try:
        config = read_json(source.folder / "config.json")
        model_type = config["model_type"]
    except (JobError, KeyError) as error:
        raise JobError(
            f"The model {source.name} has no config.json with a model_type ({cause_of(error)})."
        ) from error
    return family_entry(config | {"model_type": str(model_type)})
