"""Learns how a loaded model's layers attend, and refuses what the paged kernels can't repeat.

It runs a few tokens with a stand-in for attention that gives zeros. The findings are exact in any
precision, and hold for the whole context, which no short comparison of logits could show.
"""

import inspect
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.families.generic.attention import MaskRule, attending
from mmbatch.models.kernels.paged import AttentionForm
from mmbatch.models.nn.hooks import Reached, on_device

TOKENS = 6
TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}  # as transformers' processors number them
# The mask holds the window too, and is what transformers obeys.
KNOWN_OPTIONS = {"scaling", "softcap", "sliding_window", "dropout", "is_causal"}
PASSED_THROUGH = {"position_ids", "token_type_ids", "mm_token_type_ids", "logits_to_keep"}
OPTION_MEANINGS = {"s_aux": "sinks", "sinks": "sinks", "position_bias": "a bias by position"}


class Unfit(JobError):
    """The generic family can't serve this model. The message says why, as a clause."""


class Call(NamedTuple):
    """One layer's use of the attention interface. Tensors are [1, heads, tokens, head size]."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]


@dataclass(frozen=True)
class Survey:
    modules: list[Any]  # in the order of their calls
    forms: list[AttentionForm]
    heads: int
    kv_heads: int  # a multiple of every layer's
    head_size: int  # the largest, of keys or values
    span_tokens: frozenset[int]  # a stretch of one of these is a span


@torch.inference_mode()
def survey(model: Any, text_token: int, context_tokens: int) -> Survey:
    """`text_token` is any token of plain text."""
    calls, _ = _pass(model, [text_token] * TOKENS, mask_rules=True)
    if not calls:
        raise Unfit("its layers don't use transformers' attention interface")
    windows: dict[int, int | None] = {}  # layers of a kind share a mask
    forms = []
    for call in calls:
        _check_options(call)
        if id(call.mask) not in windows:
            windows[id(call.mask)] = _window(call.mask, context_tokens)
        scale = call.options.get("scaling") or call.queries.shape[-1] ** -0.5
        soft_cap = call.options.get("softcap")
        forms.append(AttentionForm(float(scale), windows[id(call.mask)], soft_cap))
    heads = calls[0].queries.shape[1]
    kv_heads = math.lcm(*(call.keys.shape[1] for call in calls))
    if any(call.queries.shape[1] != heads for call in calls):
        raise Unfit("its layers differ in their number of heads")
    _check_tokens_meet_only_in_attention(model, text_token)
    _check_positions_are_each_tokens_own(model, text_token, context_tokens)
    span_tokens, forms = _spans(model, text_token, forms)
    head_size = max(max(call.keys.shape[-1], call.values.shape[-1]) for call in calls)
    modules = [call.module for call in calls]
    return Survey(modules, forms, heads, kv_heads, head_size, span_tokens)


@torch.inference_mode()
def waits_for_gpu(model: Any, text_token: int) -> bool:
    """Whether a step reads from the device as it goes, which a CUDA graph can't do."""
    inputs = on_device(model, _inputs([text_token]))
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with attending(model, lambda *arguments: _zeros(Call(*arguments))):
            model(**inputs, use_cache=False)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False


def _inputs(tokens: list[int]) -> dict[str, Tensor]:
    return {"input_ids": torch.tensor([tokens]), "position_ids": torch.arange(len(tokens))[None]}


def _zeros(call: Call) -> Tensor:
    _, heads, tokens, _ = call.queries.shape
    return call.queries.new_zeros(1, tokens, heads, call.values.shape[-1])


def _pass(
    model: Any,
    tokens: list[int],
    *,
    mask_rules: bool = False,
    most_calls: int | None = None,
    **more: Tensor,
) -> tuple[list[Call], Tensor]:
    """The calls of attention, and the logits unless `most_calls` ends the pass."""
    calls: list[Call] = []

    def note(*arguments: Any) -> Tensor:
        calls.append(Call(*arguments))
        if len(calls) == most_calls:
            raise Reached
        return _zeros(calls[-1])

    logits = torch.empty(0)
    with attending(model, note, mask_rules=mask_rules), suppress(Reached):
        logits = model(**on_device(model, _inputs(tokens) | more), use_cache=False).logits[0]
    return calls, logits


def _check_options(call: Call) -> None:
    for name, value in call.options.items():
        is_flag_or_unset = value is None or isinstance(value, bool)
        if not (is_flag_or_unset or name in KNOWN_OPTIONS or name in PASSED_THROUGH):
            meaning = OPTION_MEANINGS.get(name, f"the unknown argument `{name}`")
            raise Unfit(f"its attention takes {meaning}")
    if {call.queries.shape[2], call.keys.shape[2]} != {TOKENS}:
        raise Unfit("its attention sees more than the prompt's tokens")


def _window(mask: Any, context_tokens: int) -> int | None:
    """Read off the mask at the context's end, since some models tell it nowhere else."""
    if not isinstance(mask, MaskRule):
        raise Unfit("it makes its own attention mask")
    last = context_tokens - 1
    window = int(mask.visible(last, context_tokens).sum())
    keys = torch.arange(context_tokens, device=mask.device)
    for query in (0, 1, min(window, last), last // 3, last // 2, last - 1, last):
        expected = (keys <= query) & (keys > query - window)
        if not torch.equal(mask.visible(query, context_tokens), expected):
            raise Unfit("its attention mask is neither causal nor a sliding window")
    return window if window < context_tokens else None


def _check_tokens_meet_only_in_attention(model: Any, text_token: int) -> None:
    """A NaN in one token reaches every token that depends on it, however faintly."""
    spoiled = TOKENS // 2

    def spoil(module: Any, arguments: Any, embeddings: Tensor) -> None:
        embeddings[0, spoiled] = torch.nan

    with model.get_input_embeddings().register_forward_hook(spoil):
        _, logits = _pass(model, [text_token] * TOKENS)
    if logits.isnan().any(1).nonzero().flatten().tolist() != [spoiled]:
        raise Unfit("its tokens meet outside attention, as in a recurrent or convolution layer")


def _check_positions_are_each_tokens_own(model: Any, text_token: int, context_tokens: int) -> None:
    """In a packed batch, one row may be at the context's end while another begins."""
    positions = torch.arange(TOKENS)[None]
    near, _ = _pass(model, [text_token] * TOKENS, position_ids=positions.clone())
    positions[0, -1] = context_tokens - 1
    far, _ = _pass(model, [text_token] * TOKENS, position_ids=positions)
    has_moved = torch.zeros(TOKENS, dtype=torch.bool, device=model.device)
    for one, other in zip(near, far, strict=True):
        for first, second in ((one.queries, other.queries), (one.keys, other.keys)):
            has_moved |= (first != second).any(3).any(1)[0]
    if not has_moved[-1]:
        raise Unfit("it ignores the positions that it is given")
    if has_moved[:-1].any():
        raise Unfit("its positions are scaled by the longest row of a batch")


def _spans(
    model: Any, text_token: int, forms: list[AttentionForm]
) -> tuple[frozenset[int], list[AttentionForm]]:
    """The tokens whose stretches see each other, and the forms with the layers where they do."""
    span_tokens = set()
    layer_sets = set()
    for modality, token_type in TOKEN_TYPES.items():
        token = getattr(model.config, f"{modality}_token_id", None)
        if token is None:
            continue
        calls = _pass_with_item(model, text_token, token, token_type, 2)
        sees = tuple(bool(call.mask.visible(1, 3)[2]) for call in calls)
        if not any(sees):
            continue
        span_tokens.add(token)
        layer_sets.add(sees)
        for index, form in enumerate(forms):
            if sees[index] and form.window:
                length = form.window + 1
                calls = _pass_with_item(model, text_token, token, token_type, length, index + 1)
                if calls[-1].mask.visible(length, 2)[1]:
                    raise Unfit(f"the tokens of its {modality} see past its sliding window")
                break
    if not layer_sets:
        return frozenset(), forms
    if len(layer_sets) > 1:
        raise Unfit("its layers attend differently within each modality")
    by_layer = zip(forms, layer_sets.pop(), strict=True)
    return frozenset(span_tokens), [form._replace(sees_spans=sees) for form, sees in by_layer]


def _pass_with_item(
    model: Any,
    text_token: int,
    token: int,
    token_type: int,
    length: int,
    most_calls: int | None = None,
) -> list[Call]:
    """An item of `length` tokens between two of text. No calls if the model takes no types."""
    types = torch.tensor([[0, *[token_type] * length, 0]])
    parameters = inspect.signature(model.forward).parameters
    more = {name: types for name in ("token_type_ids", "mm_token_type_ids") if name in parameters}
    if not more:
        return []
    tokens = [text_token, *[token] * length, text_token]
    return _pass(model, tokens, mask_rules=True, most_calls=most_calls, **more)[0]
