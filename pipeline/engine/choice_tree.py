"""Scores choices by likelihood: their spellings as a tree of tokens. It has no tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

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


class Decision(NamedTuple):
    best: int  # the number of the likeliest choice
    probabilities: list[float]  # of every choice; they sum to 1
    logprobs: list[float]  # of the tokens of the best choice's likeliest spelling


class ChoiceTree:
    """A node is the start of a spelling. Only nodes with children go through the model.

    Every choice has at least one spelling, and every node is scored by exactly one branch.
    """

    def __init__(self, choices: Sequence[str], encode: Callable[[str], list[int]]) -> None:
        self.choices = list(choices)
        owners = _owners(choices, encode)
        self._spellings = list(owners)
        self._owners = np.array(list(owners.values()))
        nodes: set[Path] = set()
        for spelling in self._spellings:
            nodes.update(_prefixes(spelling))
        paths = sorted(nodes)
        self.node_numbers = {path: number for number, path in enumerate(paths)}
        self.node_count = len(paths)
        self.depth = max(map(len, paths))
        # Each spelling's nodes, padded with a node past the last, whose log-probability is zero.
        self._routes = np.full((len(self._spellings), self.depth), self.node_count)
        for route, spelling in zip(self._routes, self._spellings, strict=True):
            route[: len(spelling)] = [self.node_numbers[prefix] for prefix in _prefixes(spelling)]
        self._continuations = _continuations(self._spellings)
        self.branches = self._split_into_branches(paths)

    def decide(self, by_node: LogProbabilities) -> Decision:
        """A spelling that is the start of another counts only where that other does not follow."""
        token_logprobs = np.append(by_node, 0.0)[self._routes]
        spelling_logprobs = token_logprobs.sum(1)
        likelihoods = np.exp(spelling_logprobs - spelling_logprobs.max())
        exclusive = likelihoods.copy()
        for longer, shorter in self._continuations:
            exclusive[shorter] -= likelihoods[longer]
        by_choice = np.bincount(self._owners, exclusive.clip(min=0), len(self.choices))
        best = int(by_choice.argmax())
        spelling = int(np.where(self._owners == best, exclusive, -1).argmax())
        logprobs = token_logprobs[spelling, : len(self._spellings[spelling])]
        return Decision(best, (by_choice / by_choice.sum()).tolist(), logprobs.tolist())

    def _split_into_branches(self, paths: list[Path]) -> list[Branch]:
        children: dict[Path, list[Path]] = {}
        for path in paths:
            children.setdefault(path[:-1], []).append(path)
        parents = sorted(children)  # the root first
        return [
            self._branch(parents[start : start + BRANCH_TOKENS], children)
            for start in range(0, len(parents), BRANCH_TOKENS)
        ]

    def _branch(self, parents: list[Path], children: dict[Path, list[Path]]) -> Branch:
        """The branch that scores the children of `parents`."""
        ancestors = _prefixes(parents[0][:-1])
        inputs = ancestors + [path for path in parents if path]
        places = {path: place for place, path in enumerate([(), *inputs])}
        horizons = np.zeros(len(inputs), np.int64)
        for path in inputs:
            for prefix in _prefixes(path):
                horizons[places[prefix] - 1] = places[path]
        scored: list[Path] = []
        for parent in parents:
            scored += children[parent]
        return Branch(
            tokens=[path[-1] for path in inputs],
            depths=np.array([len(path) - 1 for path in inputs], np.int64),
            horizons=horizons,
            places=np.array([places[path[:-1]] for path in scored]),
            nodes=np.array([self.node_numbers[path] for path in scored]),
            node_tokens=np.array([path[-1] for path in scored]),
        )


def _owners(choices: Sequence[str], encode: Callable[[str], list[int]]) -> dict[Path, int]:
    """Which choice each spelling counts for. Where two differ only in case, each keeps its own."""
    owners: dict[Path, int] = {}
    for recase in (str, str.upper, str.lower):
        for (number, choice), space in product(enumerate(choices), ("", " ")):
            spelling = tuple(encode(space + recase(choice[0]) + choice[1:]))
            if spelling:
                owners.setdefault(spelling, number)
    lost = set(range(len(choices))).difference(owners.values())
    if lost:
        raise JobError(f"The model can't tell the choice '{choices[min(lost)]}' from another.")
    return owners


def _prefixes(path: Path) -> list[Path]:
    """From its first token alone to the whole of it."""
    return [path[:length] for length in range(1, len(path) + 1)]


def _continuations(spellings: list[Path]) -> list[tuple[int, int]]:
    """Pairs of indices: a spelling, and the longest other one with which it starts."""
    indices = {spelling: index for index, spelling in enumerate(spellings)}
    pairs = []
    for index, spelling in enumerate(spellings):
        for prefix in reversed(_prefixes(spelling[:-1])):
            if prefix in indices:
                pairs.append((index, indices[prefix]))
                break
    return pairs
