"""Writes a checkpoint with a real model's shapes and random weights, drawn on the device."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

from mmbatch.models.hardware import choose_placement
from tests.support import tiny

TEXT_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
Parts = tuple[Any, Any]  # a configuration, and its processor


def qwen(*, small: bool) -> Parts:
    text = _text(48, 96, 2, 4, 2, 512) if small else _text(3584, 18_944, 28, 28, 4, 152_064)
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "depth": 32}
    vision["fullatt_block_indexes"] = [7, 15, 23, 31]
    sections = [16, 24, 24]
    if small:
        vision = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "depth": 2}
        vision["fullatt_block_indexes"] = [1]
        sections = [2, 2, 2]
    specials = [*tiny.QWEN_TOKENS, "<|image_pad|>", "<|video_pad|>", "<|endoftext|>"]
    tokenizer = _tokenizer(text, specials, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    size = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(size=size),
        chat_template=tiny.QWEN_VL_TEMPLATE,
    )
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    ids = tokenizer.convert_tokens_to_ids
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **text,
            "rope_parameters": rope,
            "max_position_embeddings": 128_000,
            "bos_token_id": tokenizer.pad_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={**vision, "out_hidden_size": text["hidden_size"], "tokens_per_second": 2},
        image_token_id=ids("<|image_pad|>"),
        video_token_id=ids("<|video_pad|>"),
        vision_start_token_id=ids("<|vision_start|>"),
        vision_end_token_id=ids("<|vision_end|>"),
        tie_word_embeddings=False,
    )
    return config, processor


def smolvlm(text: dict[str, int], vision: dict[str, int], merge: int, *, small: bool) -> Parts:
    """A photo is four tiles and an overview."""
    if small:
        text = _text(48, 96, 2, 4, 2, 512)
        vision = _siglip(24, 48, 2, 3, side=vision["image_size"] // 4, patch=vision["patch_size"])
    side = vision["image_size"]
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = ["<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>", *grid]
    specials += ["<image>", "<end_of_utterance>"]
    tokenizer = _tokenizer(text, specials, eos_token="<end_of_utterance>", pad_token="<|im_end|>")
    tile = {"longest_edge": side}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 2 * side}, max_image_size=tile),
        tokenizer,
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, num_frames=8, fps=1),
        image_seq_len=(side // vision["patch_size"] // merge) ** 2,
        chat_template=tiny.SMOLVLM_TEMPLATE,
    )
    config = transformers.SmolVLMConfig(
        text_config={
            **text,
            "model_type": "llama",
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
            "max_position_embeddings": 8192,
        },
        vision_config=vision,
        scale_factor=merge,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def _text(*sizes: int) -> dict[str, int]:
    return dict(zip(TEXT_KEYS, sizes, strict=True))


def _siglip(
    width: int, inner: int, layers: int, heads: int, *, side: int, patch: int
) -> dict[str, int]:
    sizes = dict(zip(TEXT_KEYS, (width, inner, layers, heads), strict=False))
    return sizes | {"image_size": side, "patch_size": patch}


def _tokenizer(text: dict[str, int], specials: list[str], **named: str) -> Any:
    """The tests' few words, and made-up ones for the rest, so that every answer has a text."""
    record = json.loads(tiny.make_tokenizer([]).backend_tokenizer.to_str())
    words = record["model"]["vocab"]
    for number in range(len(words), text["vocab_size"] - len(specials)):
        words[f"Ġw{number}"] = number
    backend = Tokenizer.from_str(json.dumps(record))
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named)


SHAPES: dict[str, Callable[..., Parts]] = {
    "Qwen2.5-VL-7B": qwen,
    "SmolVLM2-2.2B": partial(
        smolvlm,
        _text(2048, 8192, 24, 32, 32, 49_280),
        _siglip(1152, 4304, 27, 16, side=384, patch=14),
        3,
    ),
    "SmolVLM2-256M": partial(
        smolvlm,
        _text(576, 1536, 30, 9, 3, 49_280),
        _siglip(768, 3072, 12, 12, side=512, patch=16),
        4,
    ),
}


def random_model(config: Any, device: torch.device | str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)


def write_checkpoint(name: str, folder: Path, *, small: bool) -> None:
    """Its end token's logit is always zero, and never the highest. Only a row's limit ends it."""
    config, processor = SHAPES[name](small=small)
    placement = choose_placement()
    model = random_model(config, placement.device, placement.dtype)
    tokenizer = processor.tokenizer
    model.get_output_embeddings().weight.data[tokenizer.all_special_ids] = 0
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        repetition_penalty=1.05 if name.startswith("Qwen") else 1.0,
    )
    processor.save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="2GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    write_checkpoint(args.name, args.folder, small=args.small)


if __name__ == "__main__":
    main()
