"""The supported model families. This table is read without importing torch."""

import importlib
from dataclasses import dataclass, replace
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
    embeds: bool = False  # gives a vector for an image or a text, and writes nothing

    @property
    def is_generic(self) -> bool:
        return self.class_path == GENERIC_FAMILY

    def family_class(self, class_path: str | None = None) -> "type[Family]":
        """`class_path` asks for another in its place: `PLAIN_FAMILY` or `GENERIC_FAMILY`."""
        module, name = (class_path or self.class_path).rsplit(".", 1)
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
GENERIC_FAMILY = "generic.family.GenericFamily"
VISUAL = ("image", "video")
ENGINE_ONLY = {  # what transformers' `generate` would do wrong
    "Whisper": "lacks the engine's windows for long recordings, and its check for silence",
    "Phi-4-multimodal": "would not switch between its LoRAs for vision and speech",
    "SigLIP": "gives no vectors",
    "CLIP": "gives no vectors",
}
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
    "siglip": FamilyEntry("SigLIP", "dual_encoders.SiglipFamily", VISUAL, embeds=True),
    "clip": FamilyEntry("CLIP", "dual_encoders.ClipFamily", VISUAL, embeds=True),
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
    if model_type not in FAMILIES:
        return FamilyEntry(
            f"this {model_type} model", GENERIC_FAMILY, plain_type(config).modalities
        )
    entry = FAMILIES[model_type]
    if _has_other_layers(config) and entry.name not in ENGINE_ONLY:
        return replace(entry, class_path=GENERIC_FAMILY)
    return entry


def _has_other_layers(config: dict[str, Any]) -> bool:
    """Than its family's own code has."""
    text = config.get("text_config") or config
    if text.get("hidden_act", "silu") != "silu":
        return True
    if config["model_type"] not in ("smolvlm", "idefics3"):
        return False
    activation = (config.get("vision_config") or {}).get("hidden_act", "gelu_pytorch_tanh")
    decoder = (config.get("text_config") or {}).get("model_type", "llama")
    return activation != "gelu_pytorch_tanh" or decoder not in ("llama", "qwen2", "qwen3")


def _supported() -> str:
    names = set()
    for entry in FAMILIES.values():
        modalities = ", ".join(entry.modalities) or "text only"
        names.add(f"{entry.name} ({modalities})")
    return f"Supported: {'; '.join(sorted(names))}; and other models that transformers loads."
