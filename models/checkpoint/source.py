"""Where a model or an adapter comes from: a folder, or one commit of a repository on the hub."""

import glob
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmbatch.models.errors import JobError, cause_of


@dataclass(frozen=True)
class Source:
    """With `name` and `commit`, another host finds its own copy."""

    kind: str  # "model" or "adapter"
    name: str
    commit: str | None  # None for a user's folder
    folder: Path

    def fetch(self, patterns: list[str]) -> None:
        if self.commit:
            _download(self.kind, self.name, self.commit, patterns)

    def fetch_files(self, files: list[Path]) -> None:
        if files:
            self.fetch([glob.escape(os.path.relpath(file, self.folder)) for file in files])


def find_source(kind: str, name: str, revision: str | None, patterns: list[str]) -> Source:
    """From the hub, it fetches the files that match `patterns`."""
    folder = Path(name)
    if folder.is_dir():
        return Source(kind, os.path.abspath(name), None, folder.resolve())
    if folder.is_absolute() or name.startswith((".", "~")):
        raise JobError(f"The {kind} folder {name} does not exist.")
    folder = _download(kind, name, revision, patterns)
    # A download's folder is named after its commit.
    return Source(kind, name, folder.name, folder.resolve())


def _download(kind: str, name: str, revision: str | None, patterns: list[str]) -> Path:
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
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=[] if "/" in patterns[0] else ["*/*"],
            tqdm_class=BarOnlyForLongDownloads,
        )
    except Exception as error:
        raise JobError(
            f"The {kind} '{name}' is not a folder, and can't be fetched from the hub. Check its "
            f"name, its revision and your access to it.\n{cause_of(error)[:300]}"
        ) from error
    finally:
        bars.close()
    return Path(str(folder))
