"""Gives each model worker a GPU of its own, among those that it sees."""

from collections.abc import Mapping, Set

from mmbatch.jobs.cluster.workers import Worker


def assign_gpus(seen: Mapping[Worker, list[str]], taken: Set[str]) -> dict[Worker, str]:
    """GPUs are named by UUID. As many workers get one as can, each the first that is free.

    So workers whose lists are rotated, as by dask-cuda, get the GPU that was meant for them.
    """
    holders: dict[str, Worker] = {}

    def place(worker: Worker, tried: set[str]) -> bool:
        """Takes a free GPU, or else one whose holder can move to another."""
        for gpu in sorted(seen[worker], key=lambda gpu: gpu in holders):
            if gpu in tried:
                continue
            tried.add(gpu)
            if gpu not in holders or place(holders[gpu], tried):
                holders[gpu] = worker
                return True
        return False

    for worker in seen:
        place(worker, set(taken))
    return {worker: gpu for gpu, worker in holders.items()}
