"""Keeps torch's threads to the cores that this process was given."""

import os
from contextlib import suppress

import psutil

from mmbatch.pipeline.host.limits import quota_cpus

OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def chosen_threads() -> int | None:
    """The user's OMP_NUM_THREADS. Of a list, the first is for the outermost loops."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return None


def openmp_binds_threads() -> bool:
    """Then it would put the threads of every replica on the same cores."""
    values = [os.environ.get(name, "").lower() for name in OPENMP_BINDINGS]
    return any(value not in ("", "false", "none", "disabled") for value in values)


def set_threads(count: int) -> None:
    import torch

    if torch.get_num_threads() != count:  # setting it empties oneDNN's cache
        torch.set_num_threads(count)


def keep_threads_within_quota() -> None:
    """By itself, torch heeds the affinity mask, but no quota."""
    quota = quota_cpus()
    if quota and not chosen_threads():
        import torch

        set_threads(min(torch.get_num_threads(), quota))


def pin_process(cpus: frozenset[int]) -> None:
    """Linux has a mask for each thread. Later threads and children inherit it."""
    if not hasattr(os, "sched_setaffinity"):
        return
    for thread in psutil.Process().threads():
        with suppress(OSError):  # it has ended, or the cpuset has changed; a pin is only for speed
            os.sched_setaffinity(thread.id, cpus)
