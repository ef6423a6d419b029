"""Gives each core a tile of its own, in place of all cores on one tile."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from mmbatch.models.hardware import Placement

T = TypeVar("T")
MOST_CORES = 4  # with more, a parcel has too few tiles to go round


def map_groups(
    compute: Callable[[T], Tensor], groups: list[T], placement: Placement
) -> list[Tensor]:
    """On a CPU, a group for each core."""
    if placement.device.type == "cpu":
        return map_per_core(compute, groups)
    return list(map(compute, groups))


def map_per_core(compute: Callable[[T], Tensor], tiles: list[T]) -> list[Tensor]:
    """No core waits at a barrier for one that another process has borrowed.

    Tiles that don't fill a round are computed by all cores together.
    """
    cores = torch.get_num_threads()
    if not 1 < cores <= MOST_CORES or len(tiles) < cores:
        return [compute(tile) for tile in tiles]
    spread = len(tiles) - len(tiles) % cores
    results = list(_pool(cores).map(torch.inference_mode()(compute), tiles[:spread]))
    torch.set_num_threads(cores)  # the pool's threads have also changed the process's default
    return results + [compute(tile) for tile in tiles[spread:]]


@functools.cache
def _pool(cores: int) -> ThreadPoolExecutor:
    def use_one_thread() -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(cores, "mmbatch-core", use_one_thread)
