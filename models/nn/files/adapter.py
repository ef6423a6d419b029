"""Reads a PEFT LoRA's folder, and refuses by name whatever can't be applied."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from mmbatch.models.errors import JobError
from mmbatch.models.nn.files.layout import read_json, tensor_shapes

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# What a tensor of the adapter is to the model's tensor that it changes:
DOWN = "lora_A"
UP = "lora_B"
EMBEDDING_DOWN = "lora_embedding_A"
EMBEDDING_UP = "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"  # of DoRA
BASE = "base"  # it takes that tensor's place, and the place of one that is tied to it
COPY = "copy"  # it takes that tensor's place alone: `modules_to_save`

REFUSED_KEYS = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# PEFT switches a variant on with a key such as `use_qalora` or `arrow_config`.
VARIANT_KEY = re.compile(r"use_\w+|\w+_config")
TRAINING_KEYS = ("eva", "loftq", "corda", "astra", "lora_ga", "velora", "megatron", "runtime")
KNOWN_VARIANT_KEYS = ("use_dora", "use_rslora", *(f"{name}_config" for name in TRAINING_KEYS))
# The other ways to start a LoRA also change the base model's weights.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
DECODER_PARTS = ("layers", "embed_tokens", "norm", "lm_head", "text_model", "decoder", "proj_out")

# Older files have the adapter's own name, such as `default`, within a tensor's.
_FACTOR = re.compile(
    rf"(.+)\.({DOWN}|{UP}|{EMBEDDING_DOWN}|{EMBEDDING_UP}|{MAGNITUDE})(\.(?!bias)[^.]+)?(\.weight)?"
)
_SAVED_MODULE = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_BASE_MODULE = re.compile(r"\.(base_layer|original_module)(?=\.)")


class LoraConfig(BaseModel):
    """The keys that the tensors don't tell, with PEFT's defaults."""

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    modules_to_save: list[str] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    def rank(self, layer: str) -> int:
        return int(_by_pattern(self.rank_pattern, layer, self.r))

    def scale(self, layer: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, layer, self.lora_alpha)
        rank = self.rank(layer)
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank


class AdapterFiles:
    def __init__(self, folder: Path) -> None:
        self.config = _read_config(folder)
        self.weights = folder / ADAPTER_WEIGHTS
        if not self.weights.is_file():
            raise JobError(
                f"The adapter in {folder} has no {ADAPTER_WEIGHTS}. Save it in that format."
            )
        self.shapes = tensor_shapes(self.weights)
        if not self.shapes:
            raise JobError(f"The adapter in {folder} holds no tensors.")
        # For each tensor of the model that changes, the names of the adapter's, by their roles.
        self.changes: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.shapes:
            target, role = self._target_and_role(name)
            twin = self.changes[target].get(role)
            # PEFT writes a saved module twice where the vocabulary has grown.
            if twin and _SAVED_MODULE.sub("", twin) != _SAVED_MODULE.sub("", name):
                raise JobError(f"The adapter holds both {name} and {twin}. Save one adapter alone.")
            self.changes[target][role] = name
        for target, roles in self.changes.items():
            self._check_factors(target, roles)

    def changes_encoder(self) -> bool:
        """Whatever is not known to be part of the decoder counts."""
        return any(plain_name(name).split(".")[0] not in DECODER_PARTS for name in self.changes)

    def _target_and_role(self, stored_name: str) -> tuple[str, str]:
        name = stored_name.removeprefix("base_model.model.")
        factor = _FACTOR.fullmatch(name)
        if factor:
            return f"{factor[1]}.weight", factor[2]
        if _BASE_MODULE.search(name):
            return _BASE_MODULE.sub("", name), BASE
        saved = self.config.modules_to_save or []
        if _SAVED_MODULE.search(name) or any(f"{module}." in name for module in saved):
            return _SAVED_MODULE.sub("", name), COPY
        return name, BASE

    def _check_factors(self, target: str, roles: dict[str, str]) -> None:
        factors = roles.keys() - {BASE, COPY}
        if not factors:
            return
        layer = target.removesuffix(".weight")
        down, up = DOWN, UP
        if factors & {EMBEDDING_DOWN, EMBEDDING_UP}:
            down, up = EMBEDDING_DOWN, EMBEDDING_UP
        wanted = {down, up, MAGNITUDE} if self.config.use_dora else {down, up}
        if factors != wanted:
            raise JobError(
                f"For {layer}, the adapter has {', '.join(sorted(factors))}, but its "
                f"{ADAPTER_CONFIG} calls for {', '.join(sorted(wanted))}."
            )
        rank = (self.config.rank(layer),)
        if self.shapes[roles[down]][:1] != rank or self.shapes[roles[up]][1:2] != rank:
            raise JobError(
                f"The adapter's tensors for {layer} don't have the rank {rank[0]}, which its "
                f"{ADAPTER_CONFIG} states."
            )


def plain_name(name: str) -> str:
    """A tensor's name without the wrappers, which transformers has rearranged over the years."""
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return ".".join(part for part in name.split(".") if part not in ("model", "language_model"))


def _read_config(folder: Path) -> LoraConfig:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise JobError(f"{folder} is no PEFT adapter: it has no {ADAPTER_CONFIG}.")
    keys = read_json(folder / ADAPTER_CONFIG)
    cure = "Merge it into its model with PEFT, and run the result as `model`."
    for key, value in keys.items():
        if not _is_supported(key, value):
            raise JobError(f"The adapter's `{key}: {value!s:.80}` is not supported. {cure}")
    try:
        return LoraConfig.model_validate(keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise JobError(f"The adapter's `{first['loc'][0]}` is wrong: {first['msg']}.") from None


def _is_supported(key: str, value: Any) -> bool:
    if key == "peft_type":
        return bool(value == "LORA")
    if key == "init_lora_weights":
        return value in PLAIN_STARTS
    is_variant = VARIANT_KEY.fullmatch(key) and key not in KNOWN_VARIANT_KEYS
    return not (value and (is_variant or key in REFUSED_KEYS))


def _by_pattern(values: dict[re.Pattern[str], Any] | None, layer: str, default: float) -> float:
    """As in PEFT, the first pattern that matches the end of the layer's name counts."""
    for pattern, value in (values or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", layer):
            return float(value)
    return default
