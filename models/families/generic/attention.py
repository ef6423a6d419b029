"""Takes over a language model's attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

WITHOUT_MASKS = "mmbatch"
WITH_MASK_RULES = "mmbatch_rules"

Attention = Callable[..., Tensor]
"""Takes what the interface gives: the module, queries, keys, values, the mask, and options."""

_current: ContextVar[Attention] = ContextVar("attention")  # so that each thread has its own


class MaskRule(NamedTuple):
    """Stands where a mask would. It tells of any place in the context, without computing it."""

    function: Callable[..., Tensor]
    device: torch.device

    def visible(self, query: int, keys: int) -> Tensor:
        """Which of the first `keys` tokens the token at `query` sees."""
        first = torch.zeros((), dtype=torch.int64, device=self.device)
        return self.function(first, first, first + query, torch.arange(keys, device=self.device))


@contextmanager
def attending(model: Any, attention: Attention, *, mask_rules: bool = False) -> Iterator[None]:
    """Within it, the language model's layers call `attention`. The encoders are left alone."""
    configs = [model.get_decoder().config, model.config.get_text_config()]
    before = [config._attn_implementation for config in configs]
    token = _current.set(attention)
    for config in configs:  # the public setter would reach the encoders' configurations too
        config._attn_implementation_internal = WITH_MASK_RULES if mask_rules else WITHOUT_MASKS
    try:
        yield
    finally:
        _current.reset(token)
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _current.get()(module, query, key, value, attention_mask, options), None


def _mask_rule(mask_function: Callable[..., Tensor], device: torch.device, **sizes: Any) -> Any:
    return MaskRule(mask_function, device)


transformers.AttentionInterface.register(WITHOUT_MASKS, _attend)
transformers.AttentionInterface.register(WITH_MASK_RULES, _attend)
transformers.AttentionMaskInterface.register(WITH_MASK_RULES, _mask_rule)
