"""What runs inside a Dask worker: it builds its stage on a run's first call, and keeps it."""

import dataclasses
import gc
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
from dask.system import CPU_COUNT

from mmbatch.jobs.cluster.workers import MODEL, Result, Role, Stage, Worker, build_stage
from mmbatch.models.cache_folder import default_store
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.protocol import Remote, Setup, refusal_to_load

THREADS_BESIDE_GPU = 2


class CannotStart(JobError):
    """This worker can't serve the job."""


class _Serving(NamedTuple):
    run_id: str
    stage: Stage


_serving: dict[Role, _Serving] = {}
_ended_runs: set[tuple[str, Role]] = set()
_starting = threading.Lock()  # a worker in both roles must not import transformers in two threads


def call_stage(
    setup: Setup,
    worker: Worker,
    workers_on_host: int,
    function: Callable[..., Result],
    *args: Any,
    **kwargs: Any,
) -> Result:
    """A worker serves one run at a time. `workers_on_host` counts those in its own role."""
    if (setup.run_id, worker.role) in _ended_runs:
        raise RunError(f"Another job has taken the worker {worker.name}. Give each job its own.")
    if not _serves(setup.run_id, worker.role):
        _end_stage(worker.role)  # a killed driver's model would otherwise stay in memory
        with _starting:
            _serving[worker.role] = _Serving(setup.run_id, _start(setup, worker, workers_on_host))
    return function(_serving[worker.role].stage, *args, **kwargs)


def end_run(run_id: str, role: Role) -> None:
    if _serves(run_id, role):
        _end_stage(role)


def gpus_here() -> list[str]:
    with _starting:
        from mmbatch.models.hardware import visible_gpus

        return visible_gpus()


def host_cores() -> int:
    return min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT)


def _serves(run_id: str, role: Role) -> bool:
    return role in _serving and _serving[role].run_id == run_id


def _end_stage(role: Role) -> None:
    if role not in _serving:
        return
    _ended_runs.add((_serving[role].run_id, role))
    _serving.pop(role).stage.close()
    gc.unfreeze()
    gc.collect()


def _start(setup: Setup, worker: Worker, workers_on_host: int) -> Stage:
    # Imports make millions of lasting objects, which the collector would scan again and again.
    gc.disable()
    try:
        if setup.server:
            return build_stage(setup, worker)
        stage = build_stage(_for_this_host(setup, setup.remote) if setup.remote else setup, worker)
        if worker.role == MODEL:
            _share_cores(setup, workers_on_host)
        return stage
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


def _share_cores(setup: Setup, workers_on_host: int) -> None:
    import torch

    # Dask's nanny sets one thread; any other number is the user's choice.
    if os.environ.get("OMP_NUM_THREADS", "1") != "1":
        return
    if setup.device != "cpu" and torch.cuda.is_available():
        # Its threads only copy pixels. More would spin on the decode workers' cores.
        torch.set_num_threads(min(torch.get_num_threads(), THREADS_BESIDE_GPU))
    elif setup.remote:
        torch.set_num_threads(max(1, host_cores() // workers_on_host))
