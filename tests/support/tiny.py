"""Tiny random checkpoints, built offline, whose logits react to every part of their input."""

import json

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "User: Assistant: System: You check photos. Describe this image in detail.\n\n",
    "Is there a cat in the image? Compare them, and say what moves in this video.\n\nFrame from",
    "You are provided the following series of frames from a video. seconds> user assistant\n\n\n",
]
TEXT = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
FULL_TEXT = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "vocab_size": 49_280,
}
FULL_VISION = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
}
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<' + p.type + '>' }}{% endfor %}"
    "<end_of_utterance>{{ '\\n' }}{% endfor %}Assistant:"
)


def make_tokenizer(specials, **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def save_sensitive(model, folder, seed=0, gain=1.5):
    """With the default initialisation, a wrong image or position would barely move a logit."""
    generator = torch.Generator().manual_seed(seed)
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    norms = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
    zero_centred = {id(m.weight) for m in model.modules() if type(m).__name__ in norms}
    if zero_centred:  # at 1.5, rounding alone moves transformers' own logits by over 1e-4
        gain = 1.2
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if id(parameter) in embeddings:
            parameter.data = noise * 0.1
        elif ".experts." in name:
            parameter.data = noise * gain / parameter.shape[-1] ** 0.5
        elif name.endswith("A_log"):  # from heads that remember all to ones that soon forget
            parameter.data = torch.linspace(-6, 0.5, len(noise))
        elif id(parameter) in zero_centred:
            parameter.data = noise * 0.2
        elif parameter.ndim > 1:
            parameter.data = noise * gain / parameter[0].numel() ** 0.5
        else:
            parameter.data = noise * 0.2 + (1 if name.endswith("weight") else 0)
    model.save_pretrained(folder)
    return folder


def smolvlm(folder, seed=0, full_size=False):
    """At `full_size` it has the shape of SmolVLM2-256M."""
    side, merge, text, vision = (512, 4, FULL_TEXT, FULL_VISION) if full_size else (32, 2, {}, {})
    grid = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    marks = ["<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>", *grid]
    tokenizer = make_tokenizer(
        [*marks, "<image>", "<end_of_utterance>"],
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    tile = {"longest_edge": side}
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 2 * side}, max_image_size=tile),
        tokenizer,
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, num_frames=8, fps=1),
        image_seq_len=64 if full_size else 4,
        chat_template=SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    config = transformers.SmolVLMConfig(
        text_config={
            **TEXT,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
            **text,
        },
        vision_config={
            "hidden_size": 24,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 3,
            "image_size": side,
            "patch_size": 8,
            **vision,
        },
        scale_factor=merge,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.SmolVLMForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    # Over 30 layers, a higher gain would blow half precision's rounding up to a real fault's size.
    return save_sensitive(model, folder, seed, gain=0.7 if full_size else 1.5)


DOCUMENT_TAGS = [f"<loc_{number}>" for number in range(200)]


def idefics3(folder):
    """Like granite-docling, it has tied embeddings, and tags that are special tokens."""
    grid = [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)]
    marks = ["<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>", *grid]
    tokenizer = make_tokenizer(
        [*marks, "<image>", "<end_of_utterance>", *DOCUMENT_TAGS],
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes),
        tokenizer,
        image_seq_len=4,
        chat_template=SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0}
    text = {**TEXT, "model_type": "llama", "vocab_size": len(tokenizer), "rope_parameters": rope}
    vision = {"hidden_size": 24, "intermediate_size": 48, "image_size": 32, "patch_size": 8}
    config = transformers.Idefics3Config(
        text_config={**text, "tie_word_embeddings": True},
        vision_config={**vision, "num_hidden_layers": 2, "num_attention_heads": 3},
        scale_factor=2,
        tie_word_embeddings=True,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return save_sensitive(model, folder)


QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_VL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)
TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def _qwen_vl(
    folder, name, vision, text=None, video_processor="Qwen2VLVideoProcessor", processor=None
):
    tokenizer = make_tokenizer(
        [*QWEN_TOKENS, "<|image_pad|>", "<|video_pad|>"], eos_token="<|im_end|>"
    )
    sizes = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 20_000}}
    getattr(transformers, f"{processor or name}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        getattr(transformers, video_processor)(**sizes),
        chat_template=QWEN_VL_TEMPLATE,
    ).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
    ids = tokenizer.convert_tokens_to_ids
    config = getattr(transformers, f"{name}Config")(
        text_config={**TEXT, "vocab_size": len(tokenizer), "rope_parameters": rope, **(text or {})},
        vision_config={"depth": 3, "num_heads": 2, "patch_size": 8, **vision},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
    )
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    model.generation_config.update(eos_token_id=tokenizer.eos_token_id, repetition_penalty=1.3)
    return save_sensitive(model, folder)


def qwen2_vl(folder):
    return _qwen_vl(folder, "Qwen2VL", {"embed_dim": 32, "hidden_size": 48})


def qwen2_5_vl(folder):
    vision = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 48, "window_size": 32}
    return _qwen_vl(
        folder, "Qwen2_5_VL", {**vision, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    )


def qwen3_vl(folder):
    vision = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 48}
    vision |= {"deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 16}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = {"head_dim": 16, "rope_parameters": rope}
    return _qwen_vl(folder, "Qwen3VL", vision, text, "Qwen3VLVideoProcessor")


def _text_model(folder, name, rope=None, config_name=None, **settings):
    tokenizer = make_tokenizer(QWEN_TOKENS[:2], eos_token="<|im_end|>", chat_template=TEXT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    config = getattr(transformers, f"{config_name or name}Config")(
        **TEXT,
        vocab_size=len(tokenizer) + 2,
        eos_token_id=tokenizer.eos_token_id,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, **(rope or {})},
        **settings,
    )
    return save_sensitive(getattr(transformers, f"{name}ForCausalLM")(config), folder)


def llama(folder):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return _text_model(folder, "Llama", {**rope, "original_max_position_embeddings": 64})


def qwen2(folder):
    return _text_model(folder, "Qwen2", tie_word_embeddings=True)


def qwen3(folder):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    return _text_model(folder, "Qwen3", rope, head_dim=16)


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 40}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
PARTLY_ROTARY = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}


def qwen3_moe(folder):
    """Only its second layer has experts."""
    layers = {"decoder_sparse_step": 2, "mlp_only_layers": [3]}
    return _text_model(folder, "Qwen3Moe", head_dim=16, **EXPERTS, **layers)


def qwen3_5_text(folder):
    return _text_model(folder, "Qwen3_5", PARTLY_ROTARY, "Qwen3_5Text", **DELTA_NET)


def qwen3_5_moe_text(folder):
    settings = DELTA_NET | SHARED_EXPERT
    return _text_model(folder, "Qwen3_5Moe", PARTLY_ROTARY, "Qwen3_5MoeText", **settings)


def _like_qwen3_vl(folder, name, text, rope, **vision):
    vision |= {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 48}
    vision |= {"num_position_embeddings": 16}
    text = {**text, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **rope}}
    return _qwen_vl(folder, name, vision, text, "Qwen3VLVideoProcessor", "Qwen3VL")


def qwen3_vl_moe(folder):
    """Its experts' first weights are square, so their shape hides how they lie."""
    text = {"head_dim": 16, "mlp_only_layers": [1], **EXPERTS}
    rope = {"mrope_section": [4, 2, 2]}
    return _like_qwen3_vl(folder, "Qwen3VLMoe", text, rope, deepstack_visual_indexes=[0, 2])


def qwen3_5(folder):
    return _like_qwen3_vl(folder, "Qwen3_5", DELTA_NET, PARTLY_ROTARY)


def qwen3_5_moe(folder):
    text = DELTA_NET | SHARED_EXPERT | {"layer_types": ["linear_attention", "full_attention"] * 2}
    return _like_qwen3_vl(folder, "Qwen3_5Moe", text, PARTLY_ROTARY)


PHI4_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
    "<|assistant|>"
)
PHI4_SHORT_CONTEXT = 600
PHI4_LORA = {"vision": {"r": 4, "lora_alpha": 8}, "speech": {"r": 6, "lora_alpha": 3}}


def phi4(folder, context=2048):
    """The processor's token count fixes a crop at 32 by 32 patches."""
    media = {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"}
    roles = ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer = make_tokenizer([*roles, *media.values()], chat_template=PHI4_TEMPLATE, **media)
    transformers.Phi4MultimodalProcessor(
        transformers.Phi4MultimodalImageProcessor(dynamic_hd=2),
        transformers.Phi4MultimodalFeatureExtractor(),
        tokenizer,
    ).save_pretrained(folder)
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    end = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    config = transformers.Phi4MultimodalConfig(
        **TEXT | {"max_position_embeddings": context},
        vocab_size=len(tokenizer),
        original_max_position_embeddings=PHI4_SHORT_CONTEXT,
        rope_parameters={**rope, "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 6.0]},
        tie_word_embeddings=True,
        bos_token_id=end,
        pad_token_id=end,
        eos_token_id=[end, tokenizer.convert_tokens_to_ids("<|end|>")],
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
            "image_token_id": tokenizer.image_token_id,
        },
        audio_config={
            **dict.fromkeys(["hidden_size", "ext_pw_out_channel", "nemo_conv_channels"], 16),
            "depthwise_separable_out_channel": 16,
            "intermediate_size": 24,
            "num_blocks": 2,
            "num_attention_heads": 2,
            "audio_token_id": tokenizer.audio_token_id,
        },
    )
    model = transformers.Phi4MultimodalForCausalLM(config)
    normaliser = model.model.embed_tokens_extend.audio_embed.encoder.encoder_embedding
    normaliser.global_mean += 10
    normaliser.global_invstd *= 0.1
    save_sensitive(model, folder)
    generator = torch.Generator().manual_seed(1)
    for name, settings in PHI4_LORA.items():
        tensors = {}
        for path, layer in model.model.layers.named_modules(prefix="model.layers"):
            if isinstance(layer, torch.nn.Linear):
                shapes = {
                    "A": (settings["r"], layer.in_features),
                    "B": (layer.out_features, settings["r"]),
                }
                for factor, shape in shapes.items():
                    tensors[f"{path}.lora_{factor}.weight"] = (
                        torch.randn(shape, generator=generator) / 8
                    )
        (folder / f"{name}-lora").mkdir()
        (folder / f"{name}-lora" / "adapter_config.json").write_text(json.dumps(settings))
        safetensors.torch.save_file(tensors, folder / f"{name}-lora" / "adapter_model.safetensors")
    return folder


def timed_whisper(folder):
    return whisper(folder, timestamps=True)


def whisper(folder, timestamps=False):
    marks = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe"]
    marks += ["startofprev"] * timestamps + ["nospeech", "notimestamps"]
    tokenizer = make_tokenizer([f"<|{mark}|>" for mark in marks], eos_token="<|endoftext|>")
    if timestamps:
        tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(151)])
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in marks}
    extractor = transformers.WhisperFeatureExtractor(chunk_length=3)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": shape[key] for side in ("encoder", "decoder") for key in shape},
        **tokens,
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=150,
        max_target_positions=64,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[1, 2, *list(ids.values())[1:]],
        begin_suppress_tokens=[3, ids["endoftext"]],
        max_length=64,
    )
    return save_sensitive(model, folder, gain=2)


def _dual_encoder(folder, name, image_processor, **settings):
    tokenizer = make_tokenizer(["<pad>", "</s>"], pad_token="<pad>", eos_token="</s>")
    end = tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", end)]
    )
    tokenizer.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    layers = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    layers["num_attention_heads"] = 2
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 24, "eos_token_id": end}
    config = getattr(transformers, f"{name}Config")(
        text_config=layers | text | {"bos_token_id": None, "pad_token_id": tokenizer.pad_token_id},
        vision_config=layers | {"image_size": 48, "patch_size": 8},
        **settings,
    )
    model = getattr(transformers, f"{name}Model")(config)
    return save_sensitive(model, folder)


def siglip(folder):
    size = {"height": 48, "width": 48}
    return _dual_encoder(folder, "Siglip", transformers.SiglipImageProcessor(size=size))


def clip(folder):
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 48}, crop_size=48)
    return _dual_encoder(folder, "CLIP", processor, projection_dim=16)
