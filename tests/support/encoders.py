"""Items for the vision encoders, and what transformers' modules make of them."""

import functools

import numpy as np
import torch

from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.inputs.processed import Video
from mmbatch.models.inputs.processor_settings import video_arguments
from tests.support.jobs import reference
from tests.support.media import picture

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
PACKED = [*QWEN, "phi4"]
# Of Phi-4's: odd and even edges, no padding, and two crops side by side and one above the other.
SIZES = [(64, 48), (17, 15), (130, 50), (50, 113), (448, 448), (600, 300), (215, 700), (64, 48)]


@functools.cache
def family_of(folder):
    return find_checkpoint(str(folder)).family.family_class()(folder, {})


def video(seed, frames, size=(64, 48)):
    pictures = np.stack([picture(seed + n, size) for n in range(frames)])
    return Video(pictures, [n / 2 for n in range(frames)], frames / 2)


def media_for(name):
    media = [picture(seed, size) for seed, size in enumerate(SIZES)]
    if name in QWEN:
        media[2:2] = [video(10, 6), video(20, 3, (50, 82))]
    return media


def processed(family, media):
    return [family.process("video" if isinstance(one, Video) else "image", one) for one in media]


@torch.inference_mode()
def embeddings(encoder, items):
    return [one["embeddings"] for one in encoder(items)]


@torch.inference_mode()
def qwen_embeddings(vision, family, media):
    if isinstance(media, Video):
        settings = {"return_tensors": "pt", **video_arguments(media, 2)}
        inputs = family.processor.video_processor(**settings)
        pixels, grid = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    else:
        inputs = family.processor.image_processor([media], return_tensors="pt")
        pixels, grid = inputs["pixel_values"], inputs["image_grid_thw"]
    output = vision(pixels, grid_thw=grid)
    return torch.cat([output.pooler_output, *(output.get("deepstack_features") or [])], 1)


@torch.inference_mode()
def phi4_embeddings(model, image_processor, media):
    inputs = image_processor([media], return_tensors="pt")
    count = int(inputs.pop("num_img_tokens")[0])
    token_ids = torch.full((1, count), model.config.vision_config.image_token_id)
    blank = torch.zeros(1, count, model.config.hidden_size, dtype=model.dtype)
    return model.embed_tokens_extend.image_embed(token_ids, blank, **inputs)[0]


def plain_embeddings(folder, media, precision="float32"):
    family, model = family_of(folder), reference(folder, precision).model
    if family.config.model_type == "phi4_multimodal":
        return [phi4_embeddings(model, family.processor.image_processor, one) for one in media]
    return [qwen_embeddings(model.model.visual, family, one) for one in media]


def largest_error(ours, expected):
    assert [one.shape for one in ours] == [one.shape for one in expected]
    return float((torch.cat(ours).float().cpu() - torch.cat(expected).float()).abs().max())
