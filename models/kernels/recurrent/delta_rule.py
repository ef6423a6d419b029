"""The gated delta rule, in float32.

For each token, a head's matrix S decays, learns to map the token's key to its value, and is read:

    S = decay * S
    S = S + outer(key, strength * (value - key @ S))
    result = query @ S

Segments and heads are only ever batch dimensions, so not even a NaN passes between them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK_TOKENS = 64
FORGOTTEN = -40.0  # a lower log decay counts as zero, since CPUs crawl on subnormal numbers


class Tokens(NamedTuple):
    """Each is [segments, heads, tokens, size]; the last two have a size of one."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    strengths: Tensor  # a token with no strength and a log decay of zero changes nothing


def one_token(tokens: Tokens, matrices: Tensor) -> Tensor:
    """The results of segments of one token. `matrices` are advanced in place."""
    queries, keys, values, log_decays, strengths = tokens
    matrices.mul_(_decays(log_decays))
    # One pass over the matrices serves both. The query's share of the change is added after.
    recalled, read = (torch.cat([keys, queries], 2) @ matrices).chunk(2, 2)
    change = (values - recalled).mul_(strengths)
    matrices.addcmul_(keys.mT, change)
    return torch.addcmul(read, (queries * keys).sum(-1, keepdim=True), change)


def by_blocks(tokens: Tokens, matrices: Tensor, ancestry: Tensor | None = None) -> Tensor:
    """The results of longer segments: one block, or whole ones. `matrices` are advanced in place.

    Within a block, each token's change to the matrix is linear in the changes before it, so one
    triangular system gives them all. That holds in a tree too, with a token's ancestors for those
    before it. `ancestry` is then [segments, tokens, tokens], true where a row's token is or
    descends from a column's. A tree is one block, and leaves nothing of use in `matrices`.
    """
    segments, heads, length, _ = tokens.keys.shape
    size = length if ancestry is not None else min(length, BLOCK_TOKENS)
    queries, keys, values, log_decays, strengths = (
        part.reshape(segments * heads, length // size, size, -1) for part in tokens
    )
    if ancestry is None:
        sees = torch.ones(size, size, dtype=torch.bool, device=keys.device).tril_()
        since_start = log_decays.cumsum(2)
    else:
        sees = ancestry[:, None].expand(-1, heads, -1, -1).reshape(-1, 1, size, size)
        since_start = (log_decays.mT * sees).sum(-1, keepdim=True)
    between = _decays((since_start - since_start.mT).masked_fill_(~sees, -torch.inf))
    system = (keys @ keys.mT).mul_(between).mul_(strengths)
    to_changes = torch.linalg.solve_triangular(
        system, torch.diag_embed(strengths[..., 0]), upper=False, unitriangular=True
    )
    from_changes = (queries @ keys.mT).mul_(between)
    kept = _decays(since_start)
    early_keys = keys * kept
    early_queries = queries * kept
    late_keys = keys * _decays((since_start[:, :, -1:] - since_start).clamp_(max=0))
    state = matrices.flatten(0, 1)
    results = []
    for block in range(length // size):
        errors = torch.baddbmm(values[:, block], early_keys[:, block], state, alpha=-1)
        changes = to_changes[:, block] @ errors
        results.append((early_queries[:, block] @ state).baddbmm_(from_changes[:, block], changes))
        state.mul_(kept[:, block, -1:]).baddbmm_(late_keys[:, block].mT, changes)
    return torch.cat(results, 1).view(segments, heads, length, -1)


def _decays(logs: Tensor) -> Tensor:
    return F.threshold(logs, FORGOTTEN, -torch.inf).exp_()
