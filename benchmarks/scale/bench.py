"""What each part is given, and how it states its figures."""

import functools
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scale.data import Picture, check_output, instant_row
from benchmarks.scale.processes import unpack_release


@dataclass
class Bench:
    folder: Path  # empty, and deleted after the part
    scale: float = 1.0
    release_folder: Path | None = None
    missed: int = 0

    def __post_init__(self) -> None:
        self._numbers = itertools.count()

    @functools.cached_property
    def release(self) -> Path:
        """The source tree of ea2282d."""
        return self.release_folder or unpack_release(self.new_folder())

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def new_output(self) -> Path:
        return self.folder / f"output-{next(self._numbers)}"

    def verdict(self, figure: str, target: str, met: bool) -> None:
        self.missed += not met
        print(f"{figure}; target: {target}; {'met' if met else 'MISSED'}", flush=True)


def note(text: str) -> None:
    print(f"  {text}", flush=True)


def require_answers(output: Path, rows: int, picture: Picture) -> None:
    """A figure counts only if its run was right."""
    faults = check_output(output, rows, functools.partial(instant_row, picture))
    if faults:
        raise SystemExit(f"The output is wrong: {', '.join(faults)}.")
