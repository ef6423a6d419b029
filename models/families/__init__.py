"""The supported model families. This table is read without importing torch."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmbatch.models.errors import JobError

if TYPE_CHECKING:
    from mmbatch.models.families.base import Family


@dataclass(frozen=True)
class FamilyEntry:
    name: str
    adapter: str  # module.Class in this package
    modalities: tuple[str, ...]

    def adapter_class(self) -> "type[Family]":
        module, name = self.adapter.split(".")
        adapter: type[Family] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return adapter

    def require(self, modality: str, column: str) -> None:
        if modality not in self.modalities:
            raise JobError(
                f"The column '{column}' holds {modality}, which {self.name} does not take.\n"
                f"{_supported()}"
            )


FAMILIES = {
    "smolvlm": FamilyEntry("SmolVLM2", "smolvlm.SmolVLM", ("image",)),
}


def family_entry(model_type: str) -> FamilyEntry:
    if model_type not in FAMILIES:
        raise JobError(f"Models of type '{model_type}' are not supported.\n{_supported()}")
    return FAMILIES[model_type]


def _supported() -> str:
    names = {f"{one.name} ({', '.join(('text', *one.modalities))})" for one in FAMILIES.values()}
    return f"Supported: {'; '.join(sorted(names))}."
