"""Rows that are answered by likelihood: a sequence for each branch of their tree of choices."""

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints, Prompt
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.choice_tree import ChoiceTree
from mmbatch.pipeline.engine.scheduler import Chunk
from mmbatch.pipeline.engine.sequence import Sequence

LOGIT_ROWS_AT_ONCE = 64  # bounds the memory of their float32 copy


class ChoiceScorer:
    """A row is settled exactly once. Its branches all write into one array of scores."""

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
        if not branches or not all(branch.finish_reason for branch in branches):
            return None
        del self._open[ended.name]
        for branch in branches:
            if branch.finish_reason != "stop" or branch.is_spoiled:
                return branch
        return ended


def note_scores(chunks: list[Chunk], logits: Tensor) -> None:
    """`logits` has a row for each of the chunks' `scored` places, in order."""
    rows = []
    tokens = []
    targets = []
    first_row = 0
    for chunk in chunks:
        branch = chunk.sequence.branch
        assert branch
        places = chunk.scored
        edges = slice(*np.searchsorted(branch.places, [places.start, places.stop]))
        rows.append(branch.places[edges] - places.start + first_row)
        tokens.append(branch.node_tokens[edges])
        targets.append((chunk.sequence.scores, branch.nodes[edges]))
        first_row += len(places)
    logprobs = _logprobs_at(logits, np.concatenate(rows), np.concatenate(tokens))
    by_chunk = logprobs.split([len(chunk_rows) for chunk_rows in rows])
    for (scores, nodes), chunk_logprobs in zip(targets, by_chunk, strict=True):
        assert scores is not None
        scores[nodes] = chunk_logprobs.numpy()


def _logprobs_at(logits: Tensor, rows: Ints, tokens: Ints) -> Tensor:
    """The log-probability of each token in its row of `logits`, on the CPU."""
    row_index, token_index = to_device(np.stack([rows, tokens]), logits.device)
    totals = torch.cat([piece.float().logsumexp(-1) for piece in logits.split(LOGIT_ROWS_AT_ONCE)])
    return (logits[row_index, token_index].float() - totals[row_index]).cpu()
