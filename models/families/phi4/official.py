"""Translates the official Phi-4-multimodal repository (`phi4mm`) into transformers' terms."""

import json
import re
from pathlib import Path
from typing import Any

MEDIA_TOKENS = {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"}
END_OF_TURN = "<|end|>"
RENAMED_PARTS = {
    ".base_layer.": ".",
    ".net.0.linear.": ".gate_up_proj.",
    ".net.2.": ".down_proj.",
    ".linear_q.": ".q_proj.",
    ".linear_k.": ".k_proj.",
    ".linear_v.": ".v_proj.",
    ".linear_out.": ".o_proj.",
    ".img_projection.0.": ".img_projection_up.",
    ".img_projection.2.": ".img_projection_down.",
    ".glb_GN": ".global_img_feature_extensor",
    ".sub_GN": ".sub_img_feature_extensor",
    ".audio_projection.speech.0.": ".up_proj_for_speech.",
    ".audio_projection.speech.2.": ".down_proj_for_speech.",
    ".audio_projection.vision.0.": ".up_proj_for_vision_speech.",
    ".audio_projection.vision.2.": ".down_proj_for_vision_speech.",
}
RENAMED_AUDIO_KEYS = {
    "attention_dim": "hidden_size",
    "attention_heads": "num_attention_heads",
    "linear_units": "intermediate_size",
    "depthwise_seperable_out_channel": "depthwise_separable_out_channel",
}


def native_name(name: str) -> str:
    """An adapter's tensors move under its name, as in `vision.model.layers.0...lora_A.weight`."""
    found = re.fullmatch(r"(.*\.lora_[AB])\.(\w+)\.weight", name)
    if found:
        return f"{found[2]}.{found[1]}.weight"
    for official, native in RENAMED_PARTS.items():
        name = name.replace(official, native)
    return name


def read_tokenizer(folder: Path) -> Any:
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, **MEDIA_TOKENS)


def read_config(folder: Path, tokenizer: Any) -> Any:
    import transformers

    keys = json.loads((folder / "config.json").read_bytes())
    for name in ("model_type", "architectures", "auto_map", "_attn_implementation"):
        keys.pop(name, None)
    embedding = keys.pop("embd_layer")
    encoder = keys.pop("audio_processor")["config"]
    audio = {RENAMED_AUDIO_KEYS.get(name, name): value for name, value in encoder.items()}
    keys["audio_config"] = {
        **audio,
        "nemo_conv_channels": encoder["nemo_conv_settings"]["conv_channels"],
        "bias_max_distance": encoder["relative_attention_bias_args"]["t5_bias_max_distance"],
        "downsample_rate": embedding["audio_embd_layer"]["downsample_rate"],
        "audio_token_id": tokenizer.audio_token_id,
    }
    # The remote code fixes the vision tower's shape, and transformers' defaults are that shape.
    keys["vision_config"] = {
        **keys.get("vision_config", {}),
        "crop_size": embedding["image_embd_layer"]["crop_size"],
        "image_token_id": tokenizer.image_token_id,
    }
    ends = keys["eos_token_id"]
    if not isinstance(ends, list):
        ends = [ends]
    keys["eos_token_id"] = [*ends, tokenizer.convert_tokens_to_ids(END_OF_TURN)]
    return transformers.Phi4MultimodalConfig(**keys)


def read_processor(folder: Path, tokenizer: Any) -> Any:
    import transformers

    keys = json.loads((folder / "preprocessor_config.json").read_bytes())
    image = {name: value for name, value in keys.items() if name == "dynamic_hd"}
    audio = {name: value for name, value in keys.items() if name.startswith("audio_")}
    return transformers.Phi4MultimodalProcessor(
        transformers.Phi4MultimodalImageProcessor(**image),
        transformers.Phi4MultimodalFeatureExtractor(**audio),
        tokenizer,
    )
