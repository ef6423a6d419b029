"""Qwen3.5 and 3.6, dense or with experts. They see as Qwen3-VL does."""

from mmbatch.models.families.qwen_vl import Qwen3VL
from mmbatch.models.families.text import TextModel


class Qwen35(Qwen3VL):
    """Its encoder feeds no early layers, and only a part of each head rotates."""

    def _rope_axes(self, sections: list[int] | None) -> list[int]:
        config = self.config.text_config
        width = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
        return super()._rope_axes(sections or [11, 11, 10])[: width // 2]


class Qwen35Text(TextModel):
    def native_name(self, stored_name: str) -> str:
        """Saved without its encoder, it may keep the names that it had beside it."""
        return stored_name.replace("model.language_model.", "model.")
