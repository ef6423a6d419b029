"""The CPU time that replicas take to start: four at once, against one. A tiny Phi-4 checkpoint."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from mmbatch import Job
from mmbatch.jobs.cluster.calls import ReplicaClient
from mmbatch.jobs.cluster.launch import SupervisorProcess
from mmbatch.jobs.cluster.local import LocalDaskCluster
from mmbatch.jobs.cluster.workers import MODEL
from mmbatch.jobs.run.preflight import make_setup
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.pipeline.protocol import Mode, Setup
from tests.support import tiny

TARGET = 5.0


def start_seconds(setup: Setup, replicas: int) -> float:
    with closing(LocalDaskCluster(SupervisorProcess())) as cluster:
        cluster.begin(replicas, 1)
        while len(cluster.workers(MODEL)) < replicas:
            time.sleep(0.1)
            cluster.poll()
        clients = [ReplicaClient(cluster, setup, worker) for worker in cluster.workers(MODEL)]
        for loading in [client.hardware() for client in clients]:
            loading.result()
        processes = psutil.Process().children(recursive=True)
        assert sum(one.name() == f"mmbatch-{MODEL}" for one in processes) == replicas
        return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = str(tiny.phi4(Path(scratch) / "model"))
        job = Job(
            input="", model=model, prompt="{image}", store=Path(scratch) / "store", device="cpu"
        )
        setup = make_setup(job, find_checkpoint(model), Mode.ANSWER)
        one, four = start_seconds(setup, 1), start_seconds(setup, 4)
    verdict = "met" if four <= TARGET * one else "MISSED"
    print(f"replicas: four take {four / one:.2f}x the CPU time of one; target {verdict}: {TARGET}x")
    print(f"  one: {one:.1f} s, four: {four:.1f} s")


if __name__ == "__main__":
    main()
