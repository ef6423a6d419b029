"""The number of replicas on a CPU, and the cores and threads that each stage really gets."""

import json
import math
import os
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest
import torch
from distributed import Client
from safetensors.torch import load_file

from mmbatch import Job
from mmbatch.jobs.cluster import on_worker
from mmbatch.jobs.cluster.remote import RemoteDaskCluster
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Worker
from mmbatch.jobs.run import verify
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.feeding import replicas
from mmbatch.jobs.run.preflight import make_setup
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.pipeline.host.topology import current_topology
from mmbatch.pipeline.protocol import Hardware, Mode
from mmbatch.pipeline.stages.generate import GenerateStage
from tests.jobs.cluster.test_hosts import Host
from tests.support.hosts import GIB
from tests.support.jobs import questions, read_output
from tests.support.processes import COMMAND, report_of, wait_until, with_startup_code, write_job

TOPOLOGY = current_topology()
needs_two_cores = pytest.mark.skipif(
    len(TOPOLOGY.cores) < 2 or TOPOLOGY.usable_cpus < len(os.sched_getaffinity(0)),
    reason="needs two cores and no quota",
)
# Each worker notes its threads and their masks before it loads weights, and before each step.
WATCHER = """
import glob, json, os, sys, time

def watch(owner, name):
    method = getattr(owner, name)

    def noting(*args, **kwargs):
        threads = [int(thread) for thread in os.listdir("/proc/self/task")]
        masks = {{frozenset(os.sched_getaffinity(thread)) for thread in threads}}
        with open(f"{folder}/{{method.__qualname__}}-{{os.getpid()}}", "w") as file:
            json.dump([torch.get_num_threads(), sorted(map(sorted, masks))], file)
        deadline = time.monotonic() + 60  # the first must leave rows for the second
        while name == "step" and len(glob.glob("{folder}/Replica.*")) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return method(*args, **kwargs)

    setattr(owner, name, noting)

if "worker" in sys.orig_argv or "mmbatch.jobs.cluster.supervisor" in sys.orig_argv:
    import torch
    from mmbatch.pipeline.engine.engine import Engine
    from mmbatch.pipeline.stages.replica import Replica

    watch(Replica, "__init__")
    watch(Engine, "step")
"""


@pytest.fixture
def planned(smolvlm, described):
    described.host(cores=96, per_cache=8)

    def plan(rows=10**6, items=10**6, **keys):
        job = Job(input="", model=str(smolvlm), **keys)
        setup = make_setup(job, find_checkpoint(job.model), Mode.ANSWER)
        return replicas.with_cpu_replicas(setup, job, rows, items).engine.replicas

    return plan


def test_a_small_job_loads_few_replicas(planned):
    assert planned() == 12
    assert planned(rows=10, items=10) == 1
    assert planned(rows=100, items=100) == 3
    assert planned(rows=1100, items=0) == 4


def test_memory_bounds_the_replicas(planned, described):
    described.free_memory(11)
    assert planned() == 5
    assert planned(engine={"kv_tokens": 10**8}) == 1
    described.container(memory_gib=1)
    assert planned() == 1


def test_a_replica_holds_its_weights_and_a_context(checkpoint, described):
    folder = checkpoint("llama")
    config = json.loads((folder / "config.json").read_text())
    weights = sum(map(torch.numel, load_file(folder / "model.safetensors").values()))
    keys = ("num_hidden_layers", "num_key_value_heads", "head_dim", "max_position_embeddings")
    values = weights + 2 * math.prod(config[key] for key in keys)

    def size(precision):
        job = Job(input="", model=str(folder), precision=precision)
        return replicas.replica_bytes(make_setup(job, find_checkpoint(job.model), Mode.ANSWER))

    assert (size("auto"), size("bfloat16")) == (4 * values + GIB, 2 * values + GIB)
    described.write({"proc/cpuinfo": "flags : avx512_bf16"})
    assert (size("auto"), size("float32")) == (2 * values + GIB, 4 * values + GIB)


def test_the_users_choices_hold(planned, monkeypatch, caplog):
    assert planned(engine={"replicas": 20}) == 20
    assert planned(rows=3, engine={"replicas": 20}) == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert (planned(), planned(engine={"replicas": 2})) == (1, 2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert planned(scheduler="inline", engine={"replicas": 2}) == 1
    assert "`engine.replicas` adds no replica" in caplog.text
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert planned() == 1


@pytest.mark.parametrize(("chosen", "expected"), [(None, 4), (2, 2), (8, 4)])
def test_gpus_are_counted_whatever_a_cpu_would_run(chosen, expected):
    job = SimpleNamespace(engine=SimpleNamespace(replicas=chosen))
    setup = SimpleNamespace(engine=SimpleNamespace(replicas=12))
    assert replicas.replicas_on(Hardware("cuda", "bfloat16", 4), setup, job, 100) == expected


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("backend", "variable", "expected"),
    [("engine", "", 2), ("transformers", "", 2), ("engine", "4", 4)],
)
def test_an_inline_run_keeps_to_the_quota(
    jobs, described, four_threads, monkeypatch, backend, variable, expected
):
    described.container(cpus=1.5)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    seen, generate = set(), GenerateStage.generate

    def watched(self, handoffs, drain):
        seen.add(torch.get_num_threads())
        return generate(self, handoffs, drain=drain)

    monkeypatch.setattr(GenerateStage, "generate", watched)
    jobs.run(questions(1, 1), backend=backend)
    assert seen == {expected}


@pytest.mark.parametrize(
    "compute", [plan_job, lambda job: verify._plain_answers(job, None, {0})], ids=["plan", "verify"]
)
def test_the_drivers_own_torch_keeps_to_the_quota(jobs, described, four_threads, compute):
    described.container(cpus=1.5)
    compute(Job(**jobs.settings(input=pa.Table.from_pylist(questions(1, 1)))))
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("role", "remote", "variable", "threads", "pins"),
    [
        (MODEL, False, "", 3, [set(range(4, 8))]),
        (MODEL, True, "1", 3, [set(range(4, 8))]),  # as Dask's nanny sets it
        (MODEL, True, "2", 2, [set(range(4, 8))]),
        (MODEL, True, "5", 5, []),
        (DECODE, True, "", 1, []),
    ],
)
def test_workers_divide_a_quota(
    described, four_threads, monkeypatch, role, remote, variable, threads, pins
):
    described.host(cores=8)
    described.container(cpus=5.5)
    pinned = []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(on_worker, "own_topology", current_topology)
    monkeypatch.setattr(on_worker, "_share_of", on_worker._share_of.__wrapped__)
    monkeypatch.setattr(on_worker, "_pinned_to", None)
    monkeypatch.setattr(on_worker, "pin_process", pinned.append)
    setup = SimpleNamespace(server=None, remote=remote, device="cpu")
    on_worker._take_cores(setup, Worker(role, ""), on_worker.Place(1, replicas=2))
    assert (torch.get_num_threads(), pinned) == (threads, pins)


@pytest.fixture
def watched(tmp_path):
    """An environment for workers, and a function that gives what they noted."""
    folder = tmp_path / "seen"
    environment = with_startup_code(folder, WATCHER.format(folder=folder))
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    environment.pop("OMP_NUM_THREADS", None)

    def seen(name):
        return sorted(json.loads(file.read_text()) for file in folder.glob(f"{name}-*"))

    return environment, seen


def assert_halves(seen):
    (first_threads, (first,)), (second_threads, (second,)) = seen
    assert sorted(first + second) == sorted(os.sched_getaffinity(0))
    assert first_threads <= len(first) and second_threads <= len(second)


@needs_two_cores
def test_two_replicas_are_pinned_before_they_load(jobs, background, watched):
    environment, seen = watched
    rows = [{"question": f"Is there {number}?"} for number in range(130)]
    keys = {"prompt": "{question}", "max_tokens": 2}
    job = write_job(jobs, rows, scheduler=None, engine={"replicas": 2, "max_sequences": 2}, **keys)
    assert background.start(*COMMAND, "run", job, env=environment).wait(300) == 0
    assert_halves(seen("Replica.__init__"))
    stepping = seen("Engine.step")  # the first may finish the job before the second has loaded
    assert stepping and all(one in seen("Replica.__init__") for one in stepping)
    assert report_of(jobs)["replicas"] == 2
    assert read_output(jobs.folder / "out") == jobs.run(rows, **keys).rows


@needs_two_cores
def test_remote_workers_divide_their_host_and_give_it_back(jobs, background, watched, tmp_path):
    environment, seen = watched
    host = Host(background)
    scheduler = host.scheduler(tmp_path)
    variables = {"PYTHONPATH": environment["PYTHONPATH"], "MMBATCH_KERNELS": "portable"}
    workers = [host.worker(scheduler, name, "model=1 decode=1", **variables) for name in "ab"]
    rows = [{"question": f"Is there {number}?"} for number in range(4)]
    with Client(scheduler, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
    jobs.run(rows, prompt="{question}", max_tokens=1, scheduler=scheduler)
    assert_halves(seen("Replica.__init__"))
    everywhere = sorted(os.sched_getaffinity(0))
    for worker in workers:
        wait_until(lambda pid=worker.pid: psutil.Process(pid).cpu_affinity() == everywhere)


def test_remote_workers_with_different_cores_keep_their_own():
    cluster = RemoteDaskCluster.__new__(RemoteDaskCluster)
    masks = {"tcp://a:1": "left", "tcp://a:2": "right", "tcp://a:3": "left", "tcp://b:1": "left"}
    workers = [Worker(MODEL, "", address, number) for number, address in enumerate(masks)]
    cluster._topologies, cluster._workers, cluster._gone = masks, workers, set()
    assert [cluster._place(None, worker) for worker in workers] == [(0, 2), (0, 1), (1, 2), (0, 1)]
