"""What some types need beside their defaults, for `tiny_any` to build them."""


def _square(side):
    return {"height": side, "width": side}


def _cropped(side):
    return {"size": {"shortest_edge": side}, "crop_size": _square(side)}


def _clip(**config):
    """Sixteen patches of an image, and a class token."""
    return {
        "image_processor_class": "CLIPImageProcessor",
        "image_processor": _cropped(56),
        "processor": {
            "patch_size": 14,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "config": {"vision_config": {"image_size": 56}, **config},
    }


GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
LLAVA_NEXT = _clip(**GRIDS) | {
    "image_processor_class": "LlavaNextImageProcessor",
    "image_processor": _cropped(56) | GRIDS,
}
MROPE = {"text_config": {"rope_parameters": {"mrope_section": [2, 3, 3]}}}
HALF_MROPE = {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}}
GLM = {"processor_of": "glm4v", "config": MROPE}
PIXTRAL = {
    "processor_of": "pixtral",
    "processor": {"patch_size": 14, "spatial_merge_size": 2},
    "image_processor": {"patch_size": _square(14)},
}

GEMMA4_TEXT = {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
GEMMA4 = {
    "named_tokens": ["audio_token", "boa_token", "eoa_token"],
    "defaults": {"vision_config": {}},
    "image_processor": {"max_soft_tokens": 70},
    "config": {"text_config": GEMMA4_TEXT},
}
QWEN3 = {"processor_of": "qwen3_vl", "config": MROPE}

RECIPES = {
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4,
    "gemma4_text": {"config": GEMMA4_TEXT},
    "gemma4_unified_text": {"config": GEMMA4_TEXT},
    "got_ocr2": {"image_processor": {"size": _square(1024)}},
    "hunyuan_vl": {"defaults": {"text_config": {"head_dim": 16}}},
    "llama4": {"image_processor": {"max_patches": 1}},
    "mllama": {"image_processor": {"size": _square(56)}},
    "ovis2": {"image_processor": {"size": _square(56)}, "processor": {"image_seq_length": 16}},
    "nemotron": {"config": {"num_key_value_heads": 2}},
    "qianfan_ocr": {"spellings": {"image": "<image>"}},
    "qwen3_5": {"config": HALF_MROPE},
    "qwen3_5_moe": {"config": HALF_MROPE},
    "qwen3_vl_moe": QWEN3,
    "aya_vision": {
        "image_processor": {"size": _square(56), "max_patches": 2},
        "processor": {"img_size": 56},
        "config": {"vision_config": {"image_size": 56}},
    },
    "cohere2_vision": {
        "image_processor": {"size": _square(64), "max_patches": 2, "patch_size": 2},
        "config": {"vision_config": {"image_size": 64, "patch_size": 16}},
    },
    "deepseek_vl": {
        "image_processor": {"size": _square(64)},
        "processor": {"num_image_tokens": 16},
        "config": {"vision_config": {"image_size": 64}},
    },
    "glm46v": {"config": MROPE},
    "glm4v": GLM,
    "glm4v_moe": GLM | {"config": HALF_MROPE},
    "glm_ocr": GLM,
    "janus": {
        "image_processor": {"size": _square(64)},
        "processor": {"num_image_tokens": 16},
        "config": {
            "vision_config": {"image_size": 64, "num_image_tokens": 16},
            "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16},
        },
    },
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT | {"video_processor": _cropped(56)},
    "llava_onevision": {
        "image_processor": {"size": _square(56), **GRIDS},
        "video_processor": {"size": _square(56)},
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        "config": {"vision_config": {"image_size": 56}, **GRIDS},
    },
    "mistral3": PIXTRAL,
    "paddleocr_vl": {"config": MROPE},
    "paligemma": {
        "image_processor": {"size": _square(56), "image_seq_length": 16},
        "config": {"vision_config": {"image_size": 56}},
    },
    "video_llava": {
        "image_processor": _cropped(56),
        "video_processor": _cropped(56),
        "config": {"vision_config": {"image_size": 56}},
    },
    "vipllava": _clip(vision_feature_layers=[-2, -1]),
}
