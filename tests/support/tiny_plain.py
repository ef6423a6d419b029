"""Tiny, sensitive checkpoints of models that the engine does not serve."""

import transformers
from tokenizers import processors

from tests.support.tiny import TEXT, make_tokenizer, save_sensitive

ROPE = {"rope_type": "default", "rope_theta": 100.0}
VISION = {
    "hidden_size": 24,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"height": 32, "width": 32}


def template_of(start="", **spellings):
    return (
        start + "{% for m in messages %}<turn>{{ m.role + '\\n' }}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else " + repr(spellings) + "[p.type] }}"
        "{% endfor %}<end>{% endfor %}<turn>assistant{{ '\\n' }}"
    )


def tokenizer_of(special_tokens="<bos> $A", **media):
    marks = ["<pad>", "<bos>", "<turn>", "<end>", *media.values()]
    tokenizer = make_tokenizer(
        marks, pad_token="<pad>", bos_token="<bos>", eos_token="<end>", **media
    )
    known = [(mark, tokenizer.convert_tokens_to_ids(mark)) for mark in marks]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=special_tokens, special_tokens=known
    )
    return tokenizer


def _token_ids(tokenizer):
    return {name: getattr(tokenizer, name) for name in ("pad_token_id", "eos_token_id")}


def _text(tokenizer, model_type):
    sizes = {**TEXT, "vocab_size": len(tokenizer), "rope_parameters": ROPE}
    return {**sizes, **_token_ids(tokenizer), "model_type": model_type}


def gemma3(folder):
    """Its image tokens see each other, and its sliding window is shorter than a prompt."""
    tokenizer = tokenizer_of(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=SQUARE),
        tokenizer,
        chat_template=template_of("<bos>", image="<boi>"),
        image_seq_length=4,
    ).save_pretrained(folder)
    text = _text(tokenizer, "gemma3_text") | {"head_dim": 12, "query_pre_attn_scalar": 12}
    text |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text["rope_parameters"] = {"sliding_attention": dict(ROPE), "full_attention": dict(ROPE)}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=VISION,
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return save_sensitive(transformers.Gemma3ForConditionalGeneration(config), folder)


def llava(folder):
    """As in LLaVA 1.5, the tokenizer adds the first token, and not the template."""
    tokenizer = tokenizer_of(image_token="<image>")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template_of(image="<image>\n"),
    ).save_pretrained(folder)
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer, "llama"),
        vision_config={**VISION, "model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    return save_sensitive(transformers.LlavaForConditionalGeneration(config), folder)


def internvl(folder):
    """It takes video too."""
    tokenizer = tokenizer_of(
        "$A",
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<context>",
        video_token="<video>",
    )
    transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=SQUARE, max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=4,
        chat_template=template_of(image="<context>\n", video="<video>\n"),
    ).save_pretrained(folder)
    config = transformers.InternVLConfig(
        text_config=_text(tokenizer, "qwen2"),
        vision_config=VISION,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return save_sensitive(transformers.InternVLForConditionalGeneration(config), folder)


def qwen2_audio(folder):
    """Its processor keeps two seconds of a recording."""
    tokenizer = tokenizer_of(
        "$A", audio_token="<audio>", audio_bos_token="<hear>", audio_eos_token="</hear>"
    )
    transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(chunk_length=2),
        tokenizer,
        chat_template=template_of(audio="<hear><audio></hear>"),
    ).save_pretrained(folder)
    audio = {"num_mel_bins": 80, "d_model": 32, "encoder_ffn_dim": 48, "max_source_positions": 100}
    config = transformers.Qwen2AudioConfig(
        text_config=_text(tokenizer, "qwen2"),
        audio_config={**audio, "encoder_layers": 2, "encoder_attention_heads": 2},
        audio_token_index=tokenizer.audio_token_id,
    )
    return save_sensitive(transformers.Qwen2AudioForConditionalGeneration(config), folder)


def bart(folder):
    """An encoder-decoder without a chat template. Its first token is forced."""
    tokenizer = tokenizer_of("<bos> $A <end>")
    tokenizer.save_pretrained(folder)
    shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.BartConfig(
        **{f"{side}_{key}": shape[key] for side in ("encoder", "decoder") for key in shape},
        **_token_ids(tokenizer),
        vocab_size=len(tokenizer),
        d_model=32,
        max_position_embeddings=128,
        decoder_start_token_id=tokenizer.eos_token_id,
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(
        forced_bos_token_id=tokenizer.bos_token_id, forced_eos_token_id=None, repetition_penalty=1.5
    )
    return save_sensitive(model, folder, gain=2)


def trocr(folder):
    """It reads an image, and takes no text."""
    tokenizer = tokenizer_of()
    processor = transformers.TrOCRProcessor(transformers.ViTImageProcessor(size=SQUARE), tokenizer)
    processor.save_pretrained(folder)
    decoder = transformers.TrOCRConfig(
        **_token_ids(tokenizer),
        vocab_size=len(tokenizer),
        d_model=24,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=48,
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), decoder
    )
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(
        **_token_ids(tokenizer), decoder_start_token_id=tokenizer.bos_token_id
    )
    return save_sensitive(model, folder, gain=2)
