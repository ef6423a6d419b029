"""Scores a tree of choices with any model, by feeding it each path, token by token."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mmbatch.pipeline.engine.choice_tree import ChoiceTree, LogProbabilities, Path
from mmbatch.pipeline.plain.runner import Decoding


def score_tree(decoding: Decoding, tree: ChoiceTree, scores: LogProbabilities) -> Iterator[None]:
    """Fills `scores`, of [rows, nodes], and yields after each step of the model."""
    children: dict[Path, list[Path]] = defaultdict(list)
    for path in tree.node_numbers:
        children[path[:-1]].append(path)
    waiting: list[tuple[Path, Decoding, bool]] = [((), decoding, False)]
    while waiting:
        path, state, is_shared = waiting.pop()
        if is_shared:
            state = state.fork()
        if path:
            state.feed([path[-1]] * len(scores))
            yield
        nodes = [tree.node_numbers[child] for child in children[path]]
        tokens = [child[-1] for child in children[path]]
        logprobs = state.logits.log_softmax(-1)[:, tokens]
        scores[:, nodes] = np.asarray(logprobs.cpu())
        parents = [child for child in children[path] if child in children]
        for number, child in enumerate(parents):
            waiting.append((child, state, number > 0))  # the first is taken last, and needs no copy
