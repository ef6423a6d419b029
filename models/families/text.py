"""Text-only chat models: Llama, Qwen2, Qwen2.5 and Qwen3."""

from functools import cached_property
from typing import Any

from mmbatch.models.errors import RowError
from mmbatch.models.families.base import Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.nn.decoder import Decoder


class TextModel(Family):
    plain_class = "AutoModelForCausalLM"

    @cached_property
    def processor(self) -> Any:
        return self.original_tokenizer

    def placeholders(self) -> dict[str, str]:
        return {}

    def process(self, modality: str, media: Any) -> Processed:
        raise RowError(f"a text model takes no {modality}")

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        raise RowError(f"a text model takes no {modality}")

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = self.weights(placement)
        head = weights.head(tied=self.config.tie_word_embeddings)
        return Decoder(self.config, weights.under("model"), head)
