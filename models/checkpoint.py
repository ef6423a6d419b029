"""Finds a model's files and fingerprints them, without importing torch."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families import FamilyEntry, family_entry

MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    family: FamilyEntry

    def engine_obstacle(self) -> str | None:
        """Why the engine can't run this model, if it can't."""
        return self.family.engine_obstacle

    def fingerprint(self) -> str:
        """A hash of the weights, configuration and tokenizer: their content, not their place."""
        combined = blake3()
        files = list(self.folder.glob("*"))
        for subfolder in self.family.subfolders:
            files += (self.folder / subfolder).glob("*")
        for file in sorted(files):
            if file.suffix in MODEL_SUFFIXES and file.is_file():
                name = file.relative_to(self.folder).as_posix()
                combined.update(blake3(name.encode()).digest() + _content_hash(file))
        return combined.hexdigest()


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """The checkpoint in the folder `model`, or the hub's of that name, downloaded if need be."""
    folder = Path(model)
    if not folder.is_dir():
        if folder.is_absolute() or model.startswith((".", "~")):
            raise JobError(f"The model folder {model} does not exist.")
        # The configuration comes first, so that an unsupported model costs no large download.
        subfolders = _read_family(_download(model, revision, ["config.json"]), model).subfolders
        patterns = [f"*{suffix}" for suffix in MODEL_SUFFIXES]
        folder = _download(model, revision, patterns)
        for name in subfolders:
            _download(model, revision, [f"{name}/{pattern}" for pattern in patterns])
    family = _read_family(folder, model)
    if not any(folder.glob("*.safetensors")):
        raise JobError(f"The model {model} has no .safetensors weights. Save it in that format.")
    return Checkpoint(folder.resolve(), family)


def _content_hash(file: Path) -> bytes:
    content = blake3(max_threads=blake3.AUTO)
    with file.open("rb") as stream:
        while piece := stream.read(16 << 20):
            content.update(piece)
    return content.digest()


def _read_family(folder: Path, model: str) -> FamilyEntry:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        model_type = config["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(
            f"The model {model} has no config.json with a model_type ({cause_of(error)})."
        ) from error
    if config.get("quantization_config"):
        raise JobError(f"The model {model} is quantised. Use its version with float weights.")
    return family_entry(config | {"model_type": str(model_type)})


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    shown_from = time.monotonic() + 2
    bars = ExitStack()  # the library leaves some open, with the cursor in the middle of a line

    class BarOnlyForLongDownloads(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            options |= {"leave": False, "disable": None}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)

        def display(self, *args: Any, **options: Any) -> Any:
            """The library's own refreshes would pass over tqdm's `delay`."""
            return time.monotonic() >= shown_from and super().display(*args, **options)

    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=[] if "/" in patterns[0] else ["*/*"],
            tqdm_class=BarOnlyForLongDownloads,
        )
    except Exception as error:
        raise JobError(
            f"The model '{model}' is not a folder, and can't be fetched from the hub. Check its "
            f"name, its revision and your access to it.\n{cause_of(error)[:300]}"
        ) from error
    finally:
        bars.close()
    return Path(str(folder))
