"""The supported model families. This table is read without importing torch."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmbatch.models.errors import JobError
from mmbatch.models.families.plain_types import plain_type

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

    def family_class(self, *, plain: bool = False) -> "type[Family]":
        """`plain` asks for the one that goes with transformers' `generate`."""
        module, name = (PLAIN_FAMILY if plain else self.class_path).rsplit(".", 1)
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


PLAIN_FAMILY = "plain.PlainFamily"
VISUAL = ("image", "video")
FAMILIES = {
    "smolvlm": FamilyEntry("SmolVLM2", "smolvlm.SmolVLM", VISUAL),
    "idefics3": FamilyEntry("Idefics3", "idefics3.Idefics3", ("image",)),
    "qwen2_vl": FamilyEntry("Qwen2-VL", "qwen_vl.Qwen2VL", VISUAL),
    "qwen2_5_vl": FamilyEntry("Qwen2.5-VL", "qwen_vl.Qwen25VL", VISUAL),
    "qwen3_vl": FamilyEntry("Qwen3-VL", "qwen_vl.Qwen3VL", VISUAL),
    "qwen3_vl_moe": FamilyEntry("Qwen3-VL", "qwen_vl.Qwen3VL", VISUAL),
    "qwen3_5": FamilyEntry("Qwen3.5 and 3.6", "qwen3_5.Qwen35", VISUAL),
    "qwen3_5_moe": FamilyEntry("Qwen3.5 and 3.6", "qwen3_5.Qwen35", VISUAL),
    "phi4_multimodal": FamilyEntry(
        "Phi-4-multimodal", "phi4.family.Phi4", ("image", "audio"), ("vision-lora", "speech-lora")
    ),
    "phi4mm": FamilyEntry("Phi-4-multimodal", "phi4.family.OfficialPhi4", ("image", "audio")),
    "whisper": FamilyEntry("Whisper", "whisper.family.Whisper", ("audio",), transcribes=True),
    "llama": FamilyEntry("Llama", "text.TextModel", ()),
    "qwen2": FamilyEntry("Qwen2 and Qwen2.5", "text.TextModel", ()),
    "qwen3": FamilyEntry("Qwen3", "text.TextModel", ()),
    "qwen3_moe": FamilyEntry("Qwen3", "text.TextModel", ()),
    "qwen3_5_text": FamilyEntry("Qwen3.5 and 3.6 without an encoder", "qwen3_5.Qwen35Text", ()),
    "qwen3_5_moe_text": FamilyEntry("Qwen3.5 and 3.6 without an encoder", "qwen3_5.Qwen35Text", ()),
}


def family_entry(config: dict[str, Any]) -> FamilyEntry:
    """`config` is the model's config.json. Refuses a model that no back end here can run."""
    model_type = config["model_type"]
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    return FamilyEntry(
        f"this {model_type} model",
        PLAIN_FAMILY,
        plain_type(config).modalities,
        engine_obstacle=f"the engine has no family for the type '{model_type}'",
    )


def _supported() -> str:
    names = set()
    for entry in FAMILIES.values():
        modalities = ", ".join(entry.modalities) or "text only"
        names.add(f"{entry.name} ({modalities})")
    return f"Supported: {'; '.join(sorted(names))}; and other models that transformers loads."
