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
    class_path: str  # module.Class in this package
    modalities: tuple[str, ...]
    subfolders: tuple[str, ...] = ()  # that hold more of the model
    transcribes: bool = False  # takes one recording, and no text
    engine_obstacle: str | None = None  # why only transformers' `generate` runs it

    def family_class(self) -> "type[Family]":
        module, name = self.class_path.rsplit(".", 1)
        family: type[Family] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return family

    def require(self, modality: str, column: str) -> None:
        if modality not in self.modalities:
            has_sound = modality == "video" and "audio" in self.modalities
            cure = f" For its sound track, set media.{column} to audio." if has_sound else ""
            raise JobError(
                f"The column '{column}' holds {modality}, which {self.name} does not take.{cure}\n"
                f"{_supported()}"
            )


VISUAL = ("image", "video")
FAMILIES = {
    "smolvlm": FamilyEntry("SmolVLM2", "smolvlm.SmolVLM", VISUAL),
    "idefics3": FamilyEntry("Idefics3", "idefics3.Idefics3", ("image",)),
    "qwen2_vl": FamilyEntry("Qwen2-VL", "qwen_vl.Qwen2VL", VISUAL),
    "qwen2_5_vl": FamilyEntry("Qwen2.5-VL", "qwen_vl.Qwen25VL", VISUAL),
    "qwen3_vl": FamilyEntry("Qwen3-VL", "qwen_vl.Qwen3VL", VISUAL),
    "phi4_multimodal": FamilyEntry(
        "Phi-4-multimodal", "phi4.family.Phi4", ("image", "audio"), ("vision-lora", "speech-lora")
    ),
    "phi4mm": FamilyEntry("Phi-4-multimodal", "phi4.family.OfficialPhi4", ("image", "audio")),
    "whisper": FamilyEntry("Whisper", "whisper.family.Whisper", ("audio",), transcribes=True),
    "llama": FamilyEntry("Llama", "text.TextModel", ()),
    "qwen2": FamilyEntry("Qwen2 and Qwen2.5", "text.TextModel", ()),
    "qwen3": FamilyEntry("Qwen3", "text.TextModel", ()),
}


def family_entry(model_type: str) -> FamilyEntry:
    if model_type not in FAMILIES:
        raise JobError(f"Models of type '{model_type}' are not supported.\n{_supported()}")
    return FAMILIES[model_type]


def _supported() -> str:
    names = set()
    for entry in FAMILIES.values():
        modalities = ", ".join(entry.modalities) or "text only"
        names.add(f"{entry.name} ({modalities})")
    return f"Supported: {'; '.join(sorted(names))}."
