"""A tiny, sensitive checkpoint of any type: transformers' defaults, made narrow and shallow."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from mmbatch.models.families.plain_types import plain_type
from tests.support import tiny, tiny_plain
from tests.support.tiny_recipes import RECIPES

WIDTH = 64
HEAD = 16
MOST_WEIGHTS = 40_000_000
TEXT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role + '\\n' + m.content }}<end>{% endfor %}<turn>assistant"
)
SIZES = {  # the first pattern that matches a whole key gives its value
    r"qk_head_dim": 2 * HEAD,
    r".*(head_dim|head_size)|kv_channels|d_kv": HEAD,
    r"mamba_n_heads": 2 * WIDTH // HEAD,
    r"mamba_d_head": HEAD,
    r"mamba_d_ssm": 2 * WIDTH,
    r"rotary_dim": HEAD // 2,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r".*heads|n_head": 4,
    r".*(per_tok|per_token|top_?k)|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(.*_)?(num|n)(_local|_routed)?_experts": 4,
    r"sliding_window(_size)?|window_size_left": 12,
    r"max_window_layers": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
DEPTHS = r"(.*_)?(num|n)(_hidden|_decoder)?_layers?|(en|de)coder_layers|depth|layers"
WIDTHS = r".*(hidden|intermediate|embed|ffn|mlp|proj|feature).*|.*(_dim|_rank)|dim|d_.*|n_.*"
UNSET = {"head_dim": HEAD, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len")
OWN_BUILDERS = {
    "gemma3": tiny_plain.gemma3,
    "llava": tiny_plain.llava,
    "internvl": tiny_plain.internvl,
    "qwen2_audio": tiny_plain.qwen2_audio,
    "bart": tiny_plain.bart,
    "smolvlm": tiny.smolvlm,
    "idefics3": tiny.idefics3,
    "qwen2_vl": tiny.qwen2_vl,
    "qwen2_5_vl": tiny.qwen2_5_vl,
    "qwen3_vl": tiny.qwen3_vl,
    # From the defaults, transformers is itself 7e-5 from its float64 logits: too noisy for 1e-4.
    "qwen3_5_moe_text": tiny.qwen3_5_moe_text,
}


def offered_types():
    """Each type that transformers generates text with, by the modality that it is tried on."""
    tables = {
        "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "audio": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        "image": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    types = dict.fromkeys(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "text")
    for modality, table in tables.items():
        types |= dict.fromkeys(table, modality)
    del types["phi4_multimodal"], types["whisper"]  # `generate` is no reference for these
    for name in types:
        if types[name] == "text" and "audio_config" in _config_class(name).sub_configs:
            types[name] = "audio"
    return dict(sorted(types.items()))


def build(model_type, folder, modality="text", **changes):
    """`changes` go into the configuration."""
    if model_type in OWN_BUILDERS and not changes:
        return OWN_BUILDERS[model_type](folder)
    recipe = RECIPES.get(model_type, {})
    if modality == "text":
        processor = tokenizer = tiny_plain.tokenizer_of("$A")
        tokenizer.chat_template = TEXT_TEMPLATE
    else:
        processor = _processor(model_type, recipe)
        tokenizer = processor.tokenizer
    processor.save_pretrained(folder)
    defaults = _config_class(model_type)(**recipe.get("defaults", {})).to_dict()
    settings = _shrunk(defaults, processor, is_text=modality == "text")
    _fit_encoder(settings, processor)
    _update(settings, recipe.get("config", {}))
    _update(settings, changes)
    config = _config_class(model_type).from_dict(settings)
    saved_as = {"model_type": model_type, "architectures": ["ForCausalLM"]}
    model_class = getattr(transformers, plain_type(saved_as).auto_class)
    with torch.device("meta"):
        weights = model_class.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    model = model_class.from_config(config, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=tokenizer.bos_token_id if config.is_encoder_decoder else None,
    )
    tiny.save_sensitive(model, folder)
    experts = [one for name, one in model.named_parameters() if "experts" in name and one.ndim == 3]
    for stacked in experts:
        stacked.data = stacked.data / stacked.std() * 1.5 / WIDTH**0.5
    if experts:
        model.save_pretrained(folder)
    return folder


def _config_class(model_type):
    return transformers.CONFIG_MAPPING[model_type]


def _update(settings, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _update(settings[key], value)
        else:
            settings[key] = value


def _fit_encoder(settings, processor):
    """A processor's defaults often differ from its model's."""
    images = getattr(processor, "image_processor", None)
    size = dict(getattr(images, "crop_size", None) or getattr(images, "size", None) or {})
    sounds = getattr(processor, "feature_extractor", None)
    wanted = [
        ("vision_config", "patch_size", getattr(images, "patch_size", None)),
        ("vision_config", "image_size", size.get("height")),
        ("audio_config", "num_mel_bins", getattr(sounds, "feature_size", None)),
    ]
    for section, key, value in wanted:
        if isinstance(value, int) and isinstance((settings.get(section) or {}).get(key), int):
            settings[section][key] = value


def _shrunk(settings, processor, *, is_text):
    """A language model keeps its first three layers and its last, which often differ in kind."""
    depths = [value for key, value in settings.items() if re.fullmatch(DEPTHS, key)]
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config":  # it is made again from the rest
            continue
        if key == "rope_parameters" and value:
            value = _fast_rope(value)
        elif isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, processor, is_text=key.startswith(("text", "language")))
        elif re.fullmatch(r".*_token_(id|index)", key):
            value = _token_id(key, value, processor)
        elif isinstance(value, list) and len(value) in depths and len(value) > 4:
            value = [*value[:3], value[-1]] if is_text else [value[0], value[-1]]
        elif key == "attention_multiplier":  # its default of 1 would blow rounding up
            value = 0.2
        elif key in UNSET and value is None:
            value = UNSET[key]
        elif type(value) is int and value > 0:
            value = _smaller(key, value, processor, is_text=is_text)
        small[key] = value
    if "num_key_value_heads" in small and (not is_text or "kv_lora_rank" in small):
        small["num_key_value_heads"] = 4
    return small


def _smaller(key, value, processor, *, is_text):
    if is_text and "vocab_size" in key:
        return len(getattr(processor, "tokenizer", processor))
    if key in CONTEXTS:
        return 8192 if is_text else value
    if re.fullmatch(DEPTHS, key):
        return min(value, 4 if is_text else 2)
    for pattern, size in SIZES.items():
        if re.fullmatch(pattern, key):
            return size
    if re.fullmatch(WIDTHS, key) and value > 128 and "position" not in key:
        return WIDTH
    return value


def _fast_rope(rope):
    """With a low theta, a wrong position shows in every feature."""
    changed = {key: _fast_rope(one) if isinstance(one, dict) else one for key, one in rope.items()}
    if "rope_theta" in rope:
        changed["rope_theta"] = 100.0
    if "mrope_section" in rope:
        changed["mrope_section"] = [2, 3, 3]
    return changed


def _token_id(key, default, processor):
    tokenizer = getattr(processor, "tokenizer", processor)
    name = key.rpartition("_")[0]
    for owner in (processor, tokenizer):
        token_id = getattr(owner, f"{name}_id", None)
        if isinstance(token_id, int):
            return token_id
        if getattr(owner, name, None):
            return tokenizer.convert_tokens_to_ids(str(getattr(owner, name)))
    return None if default is None else tokenizer.pad_token_id


def _processor(model_type, recipe):
    """Its tokenizer has every special token that the processor's source names or spells."""
    known_as = recipe.get("processor_of", model_type)
    processor_class = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[known_as])
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    names |= set(recipe.get("named_tokens", []))
    names -= {"bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token"}
    tokenizer = tiny_plain.tokenizer_of("$A", **{name: f"<{name}>" for name in sorted(names)})
    spelled = re.findall(r"""["'](<[^<>{}\s"']+>|\[[A-Z_]+\])["']""", source)
    tokenizer.add_tokens(sorted({*spelled, *recipe.get("tokens", [])}), special_tokens=True)
    parts = {"tokenizer": tokenizer}
    for part in processor_class.get_attributes():
        if part not in parts:
            parts[part] = _part_class(part, known_as, recipe)(**recipe.get(part, {}))
    processor = processor_class(**parts, **recipe.get("processor", {}))
    spellings = {}
    for modality in ("image", "video", "audio"):
        token = getattr(processor, f"{modality}_token", None)
        spellings[modality] = str(token or "")
    processor.chat_template = tiny_plain.template_of(**spellings | recipe.get("spellings", {}))
    return processor


def _part_class(part, model_type, recipe):
    if f"{part}_class" in recipe:
        return getattr(transformers, recipe[f"{part}_class"])
    tables = {
        "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    }
    name = tables.get(part, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES)[model_type]
    if isinstance(name, dict):
        name = name.get("torchvision") or name["pil"]
    return getattr(transformers, name)
