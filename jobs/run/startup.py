"""Starts the cluster, and has it load the model."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from mmbatch.jobs.cluster.calls import DecodeClient, ReplicaClient
from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.cluster.launch import SupervisorProcess
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Cluster, WorkerLost
from mmbatch.jobs.run.backend_choice import note_fallback, uses_generic_family
from mmbatch.jobs.run.feeding.dispatch import Dispatcher, Emit, Routines
from mmbatch.jobs.run.preflight import CheckedJob
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import INLINE
from mmbatch.models.errors import RunError
from mmbatch.models.families.memo import has_memo
from mmbatch.pipeline.protocol import Hardware, Setup
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.stages.ordering import RequestQueue

MOST_FAILED_LOADS = 3
UNKNOWN_GROWTH = 10
"""An input that can't be counted is taken to be this many times what was scanned."""


class ExpectedWork(NamedTuple):
    rows: int
    items: int


def expected_work(stats: RunStats, *, has_ended: bool) -> ExpectedWork:
    """Where the scan has not ended, the rest is taken to be like what it has seen."""
    growth = 1.0
    if not has_ended:
        left = stats.input_rows_left
        growth = UNKNOWN_GROWTH if left is None else 1 + left / stats.input_rows
    items = stats.counts["media_unique"]
    return ExpectedWork(round(growth * stats.rows_to_do), round(growth * items))


def start_cluster(
    checked: CheckedJob, supervisor: SupervisorProcess | None, run_id: str
) -> Cluster:
    """Dask is slow to import, so an inline run does without."""
    job = checked.job
    if supervisor:
        if _all_need_transformers(checked):
            supervisor.order("import")
        from mmbatch.jobs.cluster.local import LocalDaskCluster

        return LocalDaskCluster(supervisor)
    assert job.scheduler
    if job.scheduler == INLINE:
        return InlineCluster()
    from mmbatch.jobs.cluster.remote import RemoteDaskCluster

    uses_gpus = job.device != "cpu" and not job.used_server
    return RemoteDaskCluster(job.scheduler, run_id, uses_gpus=uses_gpus)


def _all_need_transformers(checked: CheckedJob) -> bool:
    """Whether the replica does, and not only a decode worker that meets a new item."""
    checkpoint = checked.checkpoint
    if checked.job.used_server:
        return False
    if checked.job.backend == "transformers" or checkpoint.engine_obstacle():
        return True
    is_remembered = has_memo(checkpoint.folder, checkpoint.adapter_folder)
    return uses_generic_family(checkpoint) or not is_remembered


def start_model(
    setup: Setup,
    cluster: Cluster,
    dispatcher: Dispatcher,
    progress: ProgressDisplay,
    queue: RequestQueue,
) -> tuple[Setup, Hardware]:
    """Returns the setup as the first replica has settled it."""
    pa.array([])  # Arrow's first array imports pandas, and now the driver has time for that
    had_fallen_back = bool(setup.obstacle)
    hardware = load_model(cluster, setup, dispatcher, progress)
    setup = settled(setup, hardware)
    if hardware.obstacle and not had_fallen_back:
        note_fallback(hardware.obstacle)
    load_processor_if_needed(cluster, setup, dispatcher, queue.next_items)
    return setup, hardware


def load_model(
    cluster: Cluster, setup: Setup, dispatcher: Dispatcher, progress: ProgressDisplay
) -> Hardware:
    """Builds one of each stage, which may still refuse the job."""
    hardware: Hardware | None = None
    losses = 0

    def wanted() -> Routines | None:
        if hardware:
            return None
        replicas = cluster.workers(MODEL)
        if not (replicas and cluster.workers(DECODE)):
            return {}

        def load(emit: Emit) -> None:
            loading = ReplicaClient(cluster, setup, replicas[0]).hardware()
            # Only the replica can tell which back end the decode workers are to prepare for.
            agreed = settled(setup, loading.result()) if setup.generic else setup
            DecodeClient(cluster, agreed).ready().result()
            emit(loading.result())

        return {"load": load}

    for event in dispatcher.stream(wanted):
        progress.note("loading the model")
        if isinstance(event, Hardware):
            hardware = event
        elif isinstance(event, WorkerLost):
            losses += 1
        if losses >= MOST_FAILED_LOADS:
            raise RunError(
                f"Workers died {losses} times as they loaded the model. Is memory short?"
            )
    assert hardware
    return hardware


def load_processor_if_needed(
    cluster: Cluster, setup: Setup, dispatcher: Dispatcher, first_items: list[Item]
) -> None:
    """The first request shows whether the store is warm. A wrong guess only delays a parcel."""
    if setup.backend != "engine" or not first_items:
        return

    def load(emit: Emit) -> None:
        for replica in cluster.workers(MODEL)[:1]:  # its feeder's first call drops the pin
            lookup = ReplicaClient(cluster, setup, replica).look_up(first_items).result()
            if len(lookup.layouts) < len(lookup.keys):
                DecodeClient(cluster, setup).expect_media().result()

    once: list[Routines] = [{"processor": load}]
    for _ in dispatcher.stream(lambda: once.pop() if once else None):
        pass


def settled(setup: Setup, first: Hardware) -> Setup:
    """The first replica's choice of back end binds all the others."""
    if first.obstacle and not setup.obstacle:
        return setup.fallen_back(first.obstacle)
    return replace(setup, may_fall_back=False)
