"""Chooses the store that a request should wait for."""

from collections.abc import Mapping

import numpy as np

from mmbatch.jobs.run.feeding.subqueue import Waiting
from mmbatch.pipeline.protocol import StoreContents
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.store.key_filter import Probes

STORED_SCORE = 1000  # an item that a store has evicted scores 1


def best_stores(batch: list[Waiting], stores: Mapping[bytes, StoreContents]) -> list[bytes | None]:
    """For each request, the store that holds most of its items. None if no store is better.

    An item that none holds goes to the store that evicted it. Any other would take it for new data,
    and evict for it what this run still needs.
    """
    numbers: dict[Item, int] = {}
    uses: list[int] = []
    starts = []
    positions = []
    for position, waiting in enumerate(batch):
        if waiting.items:
            positions.append(position)
            starts.append(len(uses))
            for item in waiting.items:
                uses.append(numbers.setdefault(item, len(numbers)))
    best: list[bytes | None] = [None] * len(batch)
    if not (uses and stores):
        return best

    scores, spread = _item_scores(list(numbers), stores)
    # The fraction settles a tie, alike for requests that begin with the same item.
    by_request = np.add.reduceat(scores[:, uses], starts, axis=1)
    first_items = np.array(uses)[starts]
    winners = (by_request + spread[:, first_items]).argmax(axis=0).tolist()
    worst = by_request.min(axis=0) if len(stores) > 1 else 0
    is_better = (by_request.max(axis=0) > worst).tolist()
    identities = list(stores)
    for position, winner, has_best in zip(positions, winners, is_better, strict=True):
        if has_best:
            best[position] = identities[winner]
    return best


def _item_scores(
    items: list[Item], stores: Mapping[bytes, StoreContents]
) -> tuple[np.ndarray, np.ndarray]:
    """By store and item: what the store knows of it, and a fraction that is as good as random."""
    probes_by_recipe: dict[bytes, Probes] = {}  # hosts with other hardware may have other keys
    scores = np.empty((len(stores), len(items)), np.int64)
    spread = np.empty(scores.shape)
    for row, (identity, contents) in enumerate(stores.items()):
        recipe = contents.keys.recipe
        if recipe not in probes_by_recipe:
            keys = [contents.keys(item.modality, item.identity) for item in items]
            probes_by_recipe[recipe] = Probes(keys)
        probes = probes_by_recipe[recipe]
        is_stored = contents.stored.has(probes)
        scores[row] = np.where(is_stored, STORED_SCORE, contents.evicted.has(probes))
        spread[row] = (probes.words ^ int.from_bytes(identity[:4])) / 2**32
    return scores, spread
