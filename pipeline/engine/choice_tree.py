"""Scores choices by likelihood: their spellings as a tree of tokens. It has no tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.errors import JobError
from mmbatch.models.inputs.layout import Ints

BRANCH_TOKENS = 128

Path = tuple[int, ...]
LogProbabilities = NDArray[np.float64]


@dataclass(frozen=True)
class Branch:
    """A part of the tree, computed in one pass behind the prompt.

    Its tokens lie in depth-first order. Each is seen by itself and its descendants, which end at
    its `horizon`. Place 0 is the prompt's last token, and place `n + 1` is `tokens[n]`.
    """

    tokens: list[int]
    depths: Ints
    horizons: Ints
    places: Ints  # from whose logits each of `nodes` gets its probability, ascending
    nodes: Ints
    node_tokens: Ints


class ChoiceTree:
    """A node is the start of a spelling. Only nodes with children go through the model."""

    def __init__(self, choices: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        self.choices = list(choices)
        owners = _owners(choices, encode)
        paths = sorted({path[:length] for path in owners for length in range(1, len(path) + 1)})
        self._numbers = {path: number for number, path in enumerate(paths)}
        self.node_count, self.depth = len(paths), max(map(len, paths))
        self._spellings, self._owners = list(owners), np.array(list(owners.values()))
        # Padded with a node past the last, whose log-probability is zero.
        self._routes = np.full((len(owners), self.depth), len(paths))
        for route, path in zip(self._routes, owners, strict=True):
            route[: len(path)] = [self._numbers[path[: n + 1]] for n in range(len(path))]
        ranks = {path: rank for rank, path in enumerate(owners)}
        starts = ((ranks[path], _longest_start(path, ranks)) for path in owners)
        self._continuations = [(rank, start) for rank, start in starts if start is not None]
        self.branches = self._cut(paths)

    def decide(self, by_node: LogProbabilities) -> tuple[int, list[float], list[float]]:
        """The likeliest choice, all their probabilities, and the logprobs of its best spelling.

        A spelling that is the start of another counts only where that other does not follow.
        """
        steps = np.append(by_node, 0.0)[self._routes]
        whole = steps.sum(1)
        weights = np.exp(whole - whole.max())
        own = weights.copy()
        for rank, start in self._continuations:
            own[start] -= weights[rank]
        sums = np.bincount(self._owners, own.clip(min=0), len(self.choices))
        best = int(sums.argmax())
        spelling = int(np.where(self._owners == best, own, -1).argmax())
        logprobs = steps[spelling, : len(self._spellings[spelling])]
        return best, (sums / sums.sum()).tolist(), logprobs.tolist()

    def _cut(self, paths: list[Path]) -> list[Branch]:
        children: dict[Path, list[Path]] = {}
        for path in paths:
            children.setdefault(path[:-1], []).append(path)
        inner = sorted(children)  # the root first
        groups = [inner[n : n + BRANCH_TOKENS] for n in range(0, len(inner), BRANCH_TOKENS)]
        return [self._branch(group, children) for group in groups]

    def _branch(self, scored: list[Path], children: dict[Path, list[Path]]) -> Branch:
        ancestors = [scored[0][:length] for length in range(1, len(scored[0]))]
        fed = ancestors + [path for path in scored if path]
        places = {path: place for place, path in enumerate([(), *fed])}
        horizons = np.zeros(len(fed), np.int64)
        for index, path in enumerate(fed):
            horizons[[places[path[: n + 1]] - 1 for n in range(len(path))]] = index + 1
        edges = [(places[p], self._numbers[one], one[-1]) for p in scored for one in children[p]]
        depths = np.array([len(path) - 1 for path in fed], np.int64)
        return Branch([path[-1] for path in fed], depths, horizons, *np.array(edges).T)


def _owners(choices: Sequence[str], encode: Callable[[str], list[int]]) -> dict[Path, int]:
    """Which choice each spelling counts for. Where two differ only in case, each keeps its own."""
    owners: dict[Path, int] = {}
    for recase in (str, str.upper, str.lower):
        for number, choice in enumerate(choices):
            for space in ("", " "):
                if path := tuple(encode(space + recase(choice[0]) + choice[1:])):
                    owners.setdefault(path, number)
    if lost := set(range(len(choices))).difference(owners.values()):
        raise JobError(f"The model can't tell the choice '{choices[min(lost)]}' from another.")
    return owners


def _longest_start(path: Path, ranks: dict[Path, int]) -> int | None:
    starts = (path[:length] for length in range(len(path) - 1, 0, -1))
    return next((ranks[start] for start in starts if start in ranks), None)
