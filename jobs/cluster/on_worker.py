"""What runs inside a Dask worker: it builds its stage on a run's first call, and keeps it."""

import dataclasses
import functools
import gc
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import secede

from mmbatch.jobs.cluster.run_state import drop_state
from mmbatch.jobs.cluster.threads import (
    chosen_threads,
    openmp_binds_threads,
    pin_process,
    set_threads,
)
from mmbatch.jobs.cluster.workers import (
    MODEL,
    Result,
    Role,
    Stage,
    Worker,
    build_stage,
    free_closed_stages,
    with_replicas,
)
from mmbatch.models.cache_folder import default_store
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.host.shares import Share, divide
from mmbatch.pipeline.host.topology import Topology, cpus_of, current_topology
from mmbatch.pipeline.protocol import Remote, Setup, refusal_to_load

THREADS_BESIDE_GPU = 2


class CannotStart(JobError):
    """This worker can't serve the job."""


class Place(NamedTuple):
    """A replica's place among those that have the same cores."""

    number: int
    replicas: int


class _Serving(NamedTuple):
    run_id: str
    model_number: int
    stage: Stage


_serving: dict[Role, _Serving] = {}
_ended_runs: set[tuple[str, Role]] = set()
_pinned_to: frozenset[int] | None = None
_starting = threading.Lock()  # a worker in both roles must not import transformers in two threads
_has_imports_beside = threading.Event()


class Packed:
    """Dask would search every list among a call's arguments, and copy them in its scheduler."""

    def __init__(self, value: Any) -> None:
        self._pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def unpacked(self) -> Any:
        return pickle.loads(self._pickled)


def call_packed(packed: Packed, *earlier: Any) -> Any:
    """`earlier` are results of other calls."""
    setup, worker, place, function, args, kwargs = packed.unpacked()
    return call_stage(setup, worker, place, function, *args, *earlier, **kwargs)


def call_beside(packed: Packed) -> Any:
    secede()  # the worker's thread goes on to its next call
    if _has_imports_beside.is_set():
        return packed.unpacked()()
    with _starting:
        function = packed.unpacked()
    _has_imports_beside.set()
    return function()


def call_stage(
    setup: Setup,
    worker: Worker,
    place: Place,
    function: Callable[..., Result],
    *args: Any,
    **kwargs: Any,
) -> Result:
    """A worker serves one run at a time. Its `place` changes as others come and go."""
    if (setup.run_id, worker.role) in _ended_runs:
        raise RunError(f"Another job has taken the worker {worker.name}. Give each job its own.")
    if not _serves(setup.run_id, worker.role):
        _end_stage(worker.role)  # a killed driver's model would otherwise stay in memory
    elif _serving[worker.role].model_number != setup.model_number:
        _close_stage(worker.role)
    if worker.role not in _serving:
        with _starting:
            stage = _start(setup, worker, place)
            _serving[worker.role] = _Serving(setup.run_id, setup.model_number, stage)
    _take_cores(setup, worker, place)
    return function(_serving[worker.role].stage, *args, **kwargs)


def end_run(run_id: str, role: Role) -> None:
    drop_state(run_id)
    if _serves(run_id, role):
        _end_stage(role)


def gpus_here() -> list[str]:
    with _starting:
        from mmbatch.models.hardware import visible_gpus

        return visible_gpus()


@functools.cache
def own_topology() -> Topology:
    """As it was before this worker pinned itself."""
    return current_topology()


def _serves(run_id: str, role: Role) -> bool:
    return role in _serving and _serving[role].run_id == run_id


def _end_stage(role: Role) -> None:
    if role not in _serving:
        return
    _ended_runs.add((_serving[role].run_id, role))
    drop_state(_serving[role].run_id)
    _close_stage(role)
    if role == MODEL and _pinned_to:  # the worker goes on to other work
        _pin(cpus_of(own_topology().cores))


def _close_stage(role: Role) -> None:
    _serving.pop(role).stage.close()
    gc.unfreeze()
    free_closed_stages()


def _start(setup: Setup, worker: Worker, place: Place) -> Stage:
    # Imports make millions of lasting objects, which the collector would scan again and again.
    gc.disable()
    try:
        if setup.server:
            return build_stage(setup, worker)
        if setup.remote:
            setup = with_replicas(_for_this_host(setup, setup.remote), place.replicas)
        _take_cores(setup, worker, place)  # first, so that the weights land in its node's memory
        return build_stage(setup, worker)
    except Exception as error:
        where = f"On the worker {worker.name}: " if setup.remote else ""
        raise CannotStart(where + refusal_to_load(error)) from error
    finally:
        gc.freeze()
        gc.enable()


def _for_this_host(setup: Setup, remote: Remote) -> Setup:
    """Another host has its own copy of the model, and its own store."""
    checkpoint = find_checkpoint(
        remote.model, remote.revision, remote.adapter, remote.adapter_revision
    )
    if checkpoint.fingerprint() != setup.fingerprint:
        place = str(checkpoint.source.folder)
        if checkpoint.adapter:
            place += f" or {checkpoint.adapter.folder}"
        raise JobError(f"The model's files in {place} differ from the driver's.")
    return dataclasses.replace(setup, checkpoint=checkpoint, store=remote.store or default_store())


def _take_cores(setup: Setup, worker: Worker, place: Place) -> None:
    if setup.server:
        return
    chosen = chosen_threads()
    if setup.remote and chosen == 1:  # Dask's nanny sets that; any other is the user's choice
        chosen = None
    if worker.role != MODEL:
        if setup.remote and MODEL not in _serving:
            set_threads(chosen or 1)
    elif _uses_gpu(setup.device):
        # Its threads only copy pixels. More would spin on the decode workers' cores.
        set_threads(chosen or min(own_topology().threads, THREADS_BESIDE_GPU))
    elif not openmp_binds_threads():
        share = _share_of(place)
        threads = chosen or share.threads
        _pin(share.cpus if threads <= len(share.cpus) else cpus_of(own_topology().cores))
        set_threads(threads)
    elif setup.remote:  # a local one keeps its threads: OpenMP has cut the mask that it inherits
        set_threads(chosen or _share_of(place).threads)


def _pin(cpus: frozenset[int]) -> None:
    """A worker that has all of its cores is left alone."""
    global _pinned_to
    if cpus != (_pinned_to or cpus_of(own_topology().cores)):
        pin_process(cpus)
        _pinned_to = cpus


@functools.cache
def _share_of(place: Place) -> Share:
    return divide(own_topology(), place.replicas)[place.number % place.replicas]


def _uses_gpu(device: str) -> bool:
    import torch

    return device != "cpu" and torch.cuda.is_available()
