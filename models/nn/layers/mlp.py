"""A decoder layer's MLP: one for all tokens, or a mixture of experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.grouped import make_grouped_linear
from mmbatch.models.kernels.selection import make_rowwise
from mmbatch.models.nn.lora import AdaptedLinear, Adapter, AdapterMasks
from mmbatch.models.nn.weights import Weights


class GatedMlp:
    suits_graphs = True

    def __init__(self, weights: Weights, adapters: Mapping[str, Adapter], name: str) -> None:
        names = [f"{name}.gate_proj", f"{name}.up_proj"]
        if f"{name}.gate_up_proj.weight" in weights:
            names = [f"{name}.gate_up_proj"]
        self._steps = make_rowwise(weights.placement)
        self._gate_and_up = AdaptedLinear(weights, adapters, *names)
        self._down = AdaptedLinear(weights, adapters, f"{name}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._steps.gate(self._gate_and_up(x, {})), {})

    def add_to(self, residual: Tensor, x: Tensor, masks: AdapterMasks) -> Tensor:
        return self._down.add_to(residual, self._steps.gate(self._gate_and_up(x, masks)), masks)


class Mixture:
    """Each token goes through its likeliest experts, and through the shared one if there is one."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._steps = make_rowwise(weights.placement)
        self._router = weights.linear("gate")
        self._experts = torch.arange(config.num_experts).to(weights.placement.device)
        self._chosen = config.num_experts_per_tok
        # As in transformers, the later types always do, and have no such setting.
        self._normalises = config.model_type != "qwen3_moe" or config.norm_topk_prob
        gates_and_ups, downs = _expert_weights(config, weights.under("experts"))
        int8 = weights.placement.int8_decoder
        self._gate_and_up = make_grouped_linear(gates_and_ups, int8=int8)
        self._down = make_grouped_linear(downs, int8=int8)
        self.suits_graphs = self._gate_and_up.suits_graphs and self._down.suits_graphs
        self._shared = None
        if getattr(config, "shared_expert_intermediate_size", 0):
            self._shared = GatedMlp(weights, {}, "shared_expert")
            self._shared_gate = weights.linear("shared_expert_gate")

    def add_to(self, residual: Tensor, x: Tensor, masks: AdapterMasks) -> Tensor:
        shares, experts = self._router(x).softmax(-1, torch.float32).topk(self._chosen)
        if self._normalises:
            shares /= shares.sum(-1, keepdim=True)
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        inner = self._gate_and_up(x.index_select(0, order // self._chosen), ends)
        by_expert = self._down(self._steps.gate(inner), ends)
        # Summed by token, since atomic additions would round differently from run to run.
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
        by_token = by_token.unflatten(0, (-1, self._chosen))
        mixed = by_token.mul_(shares[..., None].to(x.dtype)).sum(1)
        if self._shared:
            mixed.addcmul_(self._shared(x), self._shared_gate(x).sigmoid())
        return residual.add_(mixed)


def make_mlp(
    config: Any, weights: Weights, adapters: Mapping[str, Adapter], layer: int
) -> GatedMlp | Mixture:
    has_experts = getattr(config, "num_experts", 0)
    is_listed_as_dense = layer in (getattr(config, "mlp_only_layers", None) or [])
    is_between = (layer + 1) % getattr(config, "decoder_sparse_step", 1)
    if has_experts and not is_listed_as_dense and not is_between:
        return Mixture(config, weights.under("mlp"))
    return GatedMlp(weights, adapters, "mlp")


def _expert_weights(config: Any, weights: Weights) -> tuple[list[Tensor], list[Tensor]]:
    """For each expert its gate above its up projection, and its down one: [outputs, inputs]."""
    if "gate_up_proj" in weights:
        return _unstacked(config, weights["gate_up_proj"], weights["down_proj"])
    gates_and_ups = []
    downs = []
    for expert in range(config.num_experts):
        own = weights.under(str(expert))
        gates_and_ups.append(torch.cat([own["gate_proj.weight"], own["up_proj.weight"]]))
        downs.append(own["down_proj.weight"])
    return gates_and_ups, downs


def _unstacked(config: Any, gate_and_up: Tensor, down: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Qwen3-VL's are published as [inputs, outputs]. Where one is square, the other tells."""
    width = config.hidden_size
    inner = config.moe_intermediate_size
    expected = [(config.num_experts, 2 * inner, width), (config.num_experts, width, inner)]
    for first, second in [(gate_and_up, down), (gate_and_up.mT, down.mT)]:
        if [first.shape, second.shape] == expected:
            return list(first), list(second)
    raise JobError(
        f"The model's experts have the shapes {list(gate_and_up.shape)} and {list(down.shape)}, "
        f"but its config.json calls for {list(expected[0])} and {list(expected[1])}."
    )
