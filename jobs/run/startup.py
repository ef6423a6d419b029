"""Starts the cluster, and has it load the model."""

from dataclasses import replace

from mmbatch.jobs.cluster.calls import DecodeClient, ReplicaClient
from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Cluster, WorkerLost
from mmbatch.jobs.run.feeding.dispatch import Dispatcher, Emit, Routines
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.spec.job import INLINE
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Hardware, Setup

MOST_FAILED_LOADS = 3


def start_cluster(
    scheduler: str | None, run_id: str, device: str, *, served: bool = False
) -> Cluster:
    """Dask is slow to import, so an inline run does without. A `served` job needs no torch."""
    if scheduler == INLINE:
        return InlineCluster()
    if scheduler:
        from mmbatch.jobs.cluster.remote import RemoteDaskCluster

        return RemoteDaskCluster(scheduler, run_id, uses_gpus=device != "cpu" and not served)
    from mmbatch.jobs.cluster.local import LocalDaskCluster

    return LocalDaskCluster(served=served)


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


def settled(setup: Setup, first: Hardware) -> Setup:
    """The first replica's choice of back end binds all the others."""
    if first.obstacle:
        return setup.fallen_back(first.obstacle)
    return replace(setup, may_fall_back=False)
