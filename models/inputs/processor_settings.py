"""Hands a job's `processor` settings, and a video's frames, to transformers' processors."""

import math
from typing import Any

import torch

from mmbatch.models.errors import JobError, cause_of, suggest
from mmbatch.models.inputs.processed import Video

GROUPS = {"image": "images_kwargs", "video": "videos_kwargs"}
SAMPLING_KEYS = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")


def settings_by_modality(given: dict[str, Any], processor: Any) -> dict[str, dict[str, Any]]:
    """As in transformers, a setting reaches every part that knows it. Wrong ones are refused."""
    from huggingface_hub.dataclasses import validate_typed_dict

    by_modality: dict[str, dict[str, Any]] = {}
    known: set[str] = set()
    for modality, group in GROUPS.items():
        part = getattr(processor, f"{modality}_processor", None)
        if not part:
            continue
        names = set(part.valid_kwargs.__annotations__)
        known |= {group, *names}
        try:
            settings = {name: given[name] for name in given if name in names}
            settings |= given.get(group, {})
            validate_typed_dict(part.valid_kwargs, settings)
        except Exception as error:
            raise JobError(f"A `processor` setting is wrong. {cause_of(error)}") from error
        for name in SAMPLING_KEYS:
            if name in settings:
                raise JobError(
                    f"`processor.{name}` has no effect. The key `video` chooses the frames."
                )
        by_modality[modality] = settings
    for name in given:
        if name not in known:
            raise JobError(f"The model's processor has no '{name}'. {suggest(name, known)}")
    return by_modality


def within_pixels(given: dict[str, Any], processor: Any, max_pixels: int | None) -> dict[str, Any]:
    """The job's `processor` settings, for images that were scaled down to `max_pixels`.

    SmolVLM and Idefics3 would scale them up again, to a fixed number of tiles on the longer side.
    That number is lowered, unless the job sets `size`.
    """
    part = getattr(processor, "image_processor", None)
    tile = dict(getattr(part, "max_image_size", None) or {}).get("longest_edge")
    group = given.get("images_kwargs", {})
    if not (part and tile and max_pixels) or "size" in given or "size" in group:
        return given
    tiles = max(1, round(math.sqrt(max_pixels) / tile))
    size = {"longest_edge": min(tiles * tile, part.size["longest_edge"])}
    return given | {"images_kwargs": group | {"size": size}}


def video_arguments(video: Video, least_frames: int = 1) -> dict[str, Any]:
    """Frames that are already sampled. At one frame a second, an index is a real timestamp."""
    from transformers.video_utils import VideoMetadata  # slow, and the model's process needs none

    frames = torch.from_numpy(video.frames).permute(0, 3, 1, 2)
    timestamps = video.timestamps
    missing = least_frames - len(frames)
    if missing > 0:
        frames = torch.cat([frames, *[frames[-1:]] * missing])
        timestamps = timestamps + timestamps[-1:] * missing
    metadata = VideoMetadata(
        total_num_frames=video.duration,
        fps=1,
        duration=video.duration,
        frames_indices=list(timestamps),
    )
    return {
        "videos": [frames],
        "video_metadata": [metadata],
        "do_sample_frames": False,
        "return_metadata": True,
        "input_data_format": "channels_first",
    }
