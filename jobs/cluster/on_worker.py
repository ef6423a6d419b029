"""The tasks that run on a worker, and the stages that it keeps between them."""

import dataclasses
import gc
import os
import threading
from typing import Any

import psutil
from dask.system import CPU_COUNT

from mmbatch.jobs.cluster.workers import MODEL, Member, build_stage
from mmbatch.jobs.spec.job import default_store
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, RunError, cause_of
from mmbatch.pipeline.protocol import Setup

_stages: dict[str, tuple[str, Any]] = {}  # role: (run, stage)
_ended_runs: set[tuple[str, str]] = set()
_starting = threading.Lock()  # a worker in both roles must not import transformers in two threads


class CannotStart(JobError):
    """This worker can't serve the job."""


def call_stage(setup: Setup, member: Member, neighbours: int, method: str, *args: Any) -> Any:
    """A worker serves one run at a time. `neighbours` counts the host's workers in its role."""
    if (setup.run, member.role) in _ended_runs:
        raise RunError(f"Another job has taken the worker {member.name}. Give each job its own.")
    if _stages.get(member.role, ("",))[0] != setup.run:
        _end_stage(member.role)  # a killed driver's model would otherwise stay in memory
        with _starting:
            _stages[member.role] = setup.run, _start(setup, member, neighbours)
    return getattr(_stages[member.role][1], method)(*args)


def end_run(run: str, role: str) -> None:
    if _stages.get(role, ("",))[0] == run:
        _end_stage(role)


def host_cores() -> int:
    return min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT)


def _end_stage(role: str) -> None:
    if role in _stages:
        _ended_runs.add((_stages[role][0], role))
        _stages.pop(role)[1].close()
        gc.unfreeze()
        gc.collect()


def _start(setup: Setup, member: Member, neighbours: int) -> Any:
    # Imports make millions of lasting objects, which the collector would scan again and again.
    gc.disable()
    try:
        if not setup.remote:
            return build_stage(setup, member)
        stage = build_stage(_for_this_host(setup), member)
        if member.role == MODEL:
            import torch

            # Dask's nanny sets one thread; any other number is the user's choice.
            if os.environ.get("OMP_NUM_THREADS", "1") == "1":
                torch.set_num_threads(max(1, host_cores() // neighbours))
        return stage
    except Exception as error:
        where = f"On the worker {member.name}: " if setup.remote else ""
        cause = (
            str(error)
            if isinstance(error, JobError)
            else f"The model can't be loaded. {cause_of(error)}"
        )
        raise CannotStart(where + cause) from error
    finally:
        gc.freeze()
        gc.enable()


def _for_this_host(setup: Setup) -> Setup:
    """Another host has its own copy of the model, and its own store."""
    assert setup.remote
    checkpoint = find_checkpoint(setup.remote.model, setup.remote.revision)
    if checkpoint.fingerprint() != setup.fingerprint:
        raise JobError(f"The model's files in {checkpoint.folder} differ from the driver's.")
    store = setup.remote.store or default_store()
    return dataclasses.replace(setup, checkpoint=checkpoint, store=store)
