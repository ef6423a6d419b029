"""The vectors of a folder's photos by plain transformers, in batches."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModel

BATCH = 32


@torch.inference_mode()
def main(name: str, photos: str, target: str) -> None:
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    processor = AutoImageProcessor.from_pretrained(name)
    files = sorted(Path(photos).glob("*.jpg"))
    started = time.perf_counter()
    vectors = []
    for start in range(0, len(files), BATCH):
        opened = map(Image.open, files[start : start + BATCH])
        images = [ImageOps.exif_transpose(image).convert("RGB") for image in opened]
        pixels = processor(images, return_tensors="pt")
        vectors.append(model.get_image_features(**pixels).pooler_output)
    unit = torch.nn.functional.normalize(torch.cat(vectors), dim=1)
    np.savez(target, vectors=unit.numpy(), steady=time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
