"""The room that an item will take in the store, from the model's configuration alone."""

from mmbatch.models.families.base import Family
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import embedding_count
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.stages.embedding_cache import HEADER_BYTES
from mmbatch.pipeline.store.store import packed_layout


def expected_size(family: Family, placement: Placement, item: Processed) -> int:
    """In bytes. It misses what a family keeps beside the embeddings, as Phi-4 does for speech."""
    config = family.config
    if item.layout.runs:
        vision = getattr(config, "vision_config", None)
        deepstack = getattr(vision, "deepstack_visual_indexes", None) or ()
        width = config.get_text_config().hidden_size * (1 + len(deepstack))
        values = embedding_count(item.layout.runs) * width
    else:  # a recording for Whisper, whose decoder attends to whole windows
        values = item.windows * config.max_source_positions * config.d_model
    size: int = values * placement.dtype.itemsize
    return size + len(packed_layout(item.layout)) + HEADER_BYTES * max(1, item.windows)
