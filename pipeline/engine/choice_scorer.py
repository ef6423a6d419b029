"""Rows that are answered by likelihood: a sequence for each branch of their tree of choices."""

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.engine.block_keys import BlockChain
from mmbatch.pipeline.engine.choice_tree import ChoiceTree
from mmbatch.pipeline.engine.scheduler import Chunk
from mmbatch.pipeline.engine.sequence import Sequence


class ChoiceScorer:
    def __init__(self) -> None:
        self._open: dict[bytes, list[Sequence]] = {}

    def open(
        self, name: bytes, prompt: Prompt, chain: BlockChain | None, tree: ChoiceTree
    ) -> list[Sequence]:
        """The branches share their prompt through the prefix cache."""
        scores = np.full(tree.node_count, np.nan)
        self._open[name] = [
            Sequence(name, prompt, chain, 0, output=branch.tokens, branch=branch, scores=scores)
            for branch in tree.branches
        ]
        return self._open[name]

    def settle(self, ended: Sequence) -> Sequence | None:
        """The sequence that stands for its row, once all of that row's have ended."""
        if not ended.branch:
            return ended
        branches = self._open.get(ended.name, [])
        if not branches or not all(one.finish_reason for one in branches):
            return None
        del self._open[ended.name]
        return next((one for one in branches if one.finish_reason != "stop"), ended)


def note_scores(chunks: list[Chunk], logits: Tensor) -> None:
    """`logits` has a row for each of the chunks' `scored` places, in order."""
    rows, tokens, targets, first_row = [], [], [], 0
    for chunk in chunks:
        branch, places = chunk.sequence.branch, chunk.scored
        assert branch
        edges = slice(*np.searchsorted(branch.places, [places.start, places.stop]))
        rows.append(branch.places[edges] - places.start + first_row)
        tokens.append(branch.node_tokens[edges])
        targets.append((chunk.sequence.scores, branch.nodes[edges]))
        first_row += len(places)
    row, token = to_device(np.stack([np.concatenate(rows), np.concatenate(tokens)]), logits.device)
    totals = torch.cat([piece.float().logsumexp(-1) for piece in logits.split(64)])
    values = (logits[row, token].float() - totals[row]).cpu().split([len(one) for one in rows])
    for (scores, nodes), own in zip(targets, values, strict=True):
        assert scores is not None
        scores[nodes] = own.numpy()
