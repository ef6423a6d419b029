"""Merges a job's adapter into a model's tensors, one at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.nn.files.adapter import (
    BASE,
    COPY,
    DOWN,
    EMBEDDING_DOWN,
    EMBEDDING_UP,
    MAGNITUDE,
    UP,
    AdapterFiles,
    plain_name,
)
from mmbatch.models.nn.files.layout import Shapes, open_tensors


class AdapterMerge:
    """Building one finds a place in the model for every tensor of the adapter, or refuses it."""

    def __init__(
        self,
        folder: Path,
        shapes: Shapes,
        vocabulary: list[str],
        *,
        tied: bool,
        transposed: frozenset[str] = frozenset(),
        rename: Callable[[str], str] = str,
    ) -> None:
        """`shapes` are the model's. `vocabulary` names its token embeddings and its output layer,
        which may grow, and may be `tied`. The `transposed` weights are [inputs, outputs]: as in
        PEFT, the layer's type says so, whatever `fan_in_fan_out` says.
        """
        self._files = AdapterFiles(folder)
        self._tensors = open_tensors(self._files.weights, "pt")
        self._transposed = transposed
        self._roles: dict[str, dict[str, str]] = {}
        self._scales: dict[str, float] = {}
        by_plain_name = defaultdict(list)
        for name in shapes:
            by_plain_name[plain_name(name)].append(name)
        for target, roles in self._files.changes.items():
            places = [target] if target in shapes else by_plain_name[plain_name(rename(target))]
            if not places and ".experts." in target and _has_stacked_experts(shapes):
                raise JobError(
                    f"The adapter changes experts ({min(roles.values())}), which this model keeps "
                    "stacked in one tensor. Merge it into its model with PEFT, and run the result "
                    "as `model`."
                )
            if len(places) != 1 or places[0] in self._roles:
                raise JobError(
                    f"The adapter's tensor {min(roles.values())} has no place in this model. "
                    "Was it trained on another?"
                )
            self._roles[places[0]] = dict(roles)
            self._scales[places[0]] = self._files.config.scale(target.removesuffix(".weight"))
        if tied:
            self._share_base(vocabulary)
        self._check_shapes(shapes, vocabulary)

    @property
    def changed(self) -> list[str]:
        return list(self._roles)

    def apply(self, name: str, weight: Tensor) -> Tensor:
        """The model's tensor of that name, as the adapter leaves it. `weight` is not altered."""
        if name not in self._roles:
            return weight
        own: dict[str, Tensor] = {}
        for role, stored_name in self._roles[name].items():
            own[role] = self._tensors.get_tensor(stored_name).to(weight.device).float()
        weight = own.get(COPY, own.get(BASE, weight))
        down = own.get(DOWN, own.get(EMBEDDING_DOWN))
        up = own.get(UP, own.get(EMBEDDING_UP))
        if down is None or up is None:
            return weight
        is_transposed = self._is_transposed(name)
        matrix = weight.T if is_transposed else weight.flatten(1)
        merged = matrix.float().addmm(up.flatten(1), down.flatten(1), alpha=self._scales[name])
        if MAGNITUDE in own:
            merged *= own[MAGNITUDE].reshape(-1, 1) / merged.norm(dim=1, keepdim=True)
        return merged.T.contiguous() if is_transposed else merged.view(weight.shape)

    def _is_transposed(self, name: str) -> bool:
        return name in self._transposed or EMBEDDING_DOWN in self._roles[name]

    def _share_base(self, tied_names: list[str]) -> None:
        """A LoRA or a saved copy changes one of two tied layers, but a new base changes both."""
        for name in tied_names:
            base = self._roles.get(name, {}).get(BASE)
            if base:
                for other in tied_names:
                    self._roles.setdefault(other, {}).setdefault(BASE, base)

    def _check_shapes(self, shapes: Shapes, vocabulary: list[str]) -> None:
        shapes = dict(shapes)
        for name, roles in self._roles.items():
            own = {role: self._files.shapes[stored] for role, stored in roles.items()}
            shape = own.get(COPY, own.get(BASE, shapes[name]))
            first_fixed = 1 if name in vocabulary else 0
            fits = shape[first_fixed:] == shapes[name][first_fixed:]
            if not (fits and self._factors_fit(name, own, shape)):
                raise JobError(
                    f"The adapter's tensors for {name} don't fit its shape, {list(shapes[name])}. "
                    "Was it trained on another model?"
                )
            shapes[name] = shape
        is_resized = any(name in self._roles for name in vocabulary)
        if is_resized and len({shapes[name][0] for name in vocabulary}) > 1:
            raise JobError(
                f"The adapter changes the size of the vocabulary in only one of {vocabulary[0]} "
                f"and {vocabulary[-1]}. Save it with both in `modules_to_save`."
            )

    def _factors_fit(self, name: str, own: Shapes, shape: tuple[int, ...]) -> bool:
        down = own.get(DOWN, own.get(EMBEDDING_DOWN))
        up = own.get(UP, own.get(EMBEDDING_UP))
        if down is None or up is None:
            return True
        if self._is_transposed(name):
            shape = shape[::-1]
        if MAGNITUDE in own and math.prod(own[MAGNITUDE]) != up[0]:
            return False
        return (up[0], *down[1:]) == shape and math.prod(up[2:]) == 1


def _has_stacked_experts(shapes: Shapes) -> bool:
    return any(name.endswith(".experts.down_proj") for name in shapes)
