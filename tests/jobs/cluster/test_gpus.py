"""Each model worker gets a GPU of its own, whatever it sees and calls them."""

import logging
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch
from distributed import LocalCluster, get_worker
from distributed import Worker as DaskWorker

from mmbatch import JobError
from mmbatch.jobs.cluster import remote
from mmbatch.jobs.cluster.gpus import assign_gpus
from mmbatch.jobs.cluster.supervisor import LOOPBACK
from mmbatch.jobs.cluster.workers import DECODE, MODEL
from mmbatch.models.hardware import visible_gpus
from mmbatch.pipeline.stages.device_backend import DeviceBackend
from tests.support.processes import wait_until


def with_gpus(monkeypatch, uuids):
    """Gives the list of the devices that are made current."""
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(uuids))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(uuids))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=uuids[index])
    )
    return current


@pytest.mark.parametrize(
    ("variable", "uuids", "expected"),
    [
        (None, "ab", ["GPU-a", "GPU-b"]),
        ("0", "c", ["GPU-c"]),
        ("3, 1", "db", ["GPU-d", "GPU-b"]),
        ("GPU-b", ["b123"], ["GPU-b123"]),
        ("MIG-x,MIG-y", "a", ["MIG-x"]),
        ("", "", []),
    ],
)
def test_gpus_are_named_by_uuid(monkeypatch, variable, uuids, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with_gpus(monkeypatch, uuids)
    assert visible_gpus() == expected


@pytest.mark.parametrize(
    ("seen", "taken", "expected"),
    [
        ("abc abc abc", "", "abc"),
        ("c a b", "", "cab"),
        ("bca cab abc", "", "bca"),  # as dask-cuda starts them
        ("ab bc a", "", "bca"),
        ("ab ab cd", "", "abc"),
        ("ab ab ab", "", "ab-"),
        ("abc a", "ab", "c-"),
    ],
)
def test_as_many_as_can_get_one_of_their_own(seen, taken, expected):
    workers = dict(enumerate(map(list, seen.split())))
    chosen = assign_gpus(workers, set(taken))
    assert "".join(chosen.get(worker, "-") for worker in workers) == expected


def test_every_call_makes_its_gpu_the_current_one(monkeypatch):
    current = with_gpus(monkeypatch, "abc")
    monkeypatch.setattr("mmbatch.pipeline.stages.device_backend.Loader", lambda *_: None)
    backend = DeviceBackend(SimpleNamespace(device="auto", precision="auto", obstacle=None), gpu=2)
    backend.generate({}, pin=None, drain=True)
    assert current == [torch.device("cuda", 2)] * 2


def gpus_in_name():
    seen = get_worker().name.partition(":")[2]
    if seen == "broken":
        raise RuntimeError("CUDA unknown error")
    return list(seen)


class Host:
    """Dask workers in this process. One named `one:ab` sees the GPUs a and b."""

    def __init__(self, resources):
        self._dask = resources.enter_context(
            LocalCluster(
                n_workers=0,
                processes=False,
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
                **LOOPBACK,
            )
        )
        self._resources = resources
        self._workers = {}
        joined = remote.RemoteDaskCluster(self._dask.scheduler_address, "run", uses_gpus=True)
        self.cluster = resources.enter_context(closing(joined))

    def start(self, *names, roles=(MODEL,)):
        async def started(name):
            options = {"name": name, "nthreads": 1, "resources": dict.fromkeys(roles, 1)}
            options |= {"dashboard": False, "dashboard_address": "127.0.0.1:0", **LOOPBACK}
            return await DaskWorker(self._dask.scheduler_address, **options)

        for name in names:
            self._workers[name] = self._dask.sync(started, name)
            self._resources.callback(self.stop, name)

    def stop(self, name):
        self._dask.sync(self._workers[name].close)

    def wait_for(self, condition):
        wait_until(lambda: self.cluster.poll() or condition(), 30)

    def gpus(self):
        return {worker.name: worker.gpu for worker in self.cluster.workers(MODEL)}


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(remote, "gpus_here", gpus_in_name)
    with ExitStack() as resources:
        yield Host(resources)


def test_workers_that_each_see_one_or_none(host):
    host.start("one:a", "two:b", "three:", roles=(MODEL, DECODE))
    host.wait_for(lambda: len(host.gpus()) == 3)
    assert host.gpus() == {"one:a": 0, "two:b": 0, "three:": 0}
    assert sorted(worker.number for worker in host.cluster.workers(MODEL)) == [0, 1, 2]
    assert len(host.cluster.workers(DECODE)) == 3


def test_one_too_many_is_told_and_gets_the_gpu_that_is_freed(host, caplog):
    host.start("one:ab", "two:a")
    host.wait_for(lambda: len(host.gpus()) == 2)
    host.start("spare:ab")
    host.wait_for(lambda: "spare:ab has no GPU of its own" in caplog.text)
    host.cluster.poll()
    assert host.gpus() == {"one:ab": 1, "two:a": 0}
    assert caplog.text.count("no GPU of its own") == 1
    host.stop("one:ab")
    host.wait_for(lambda: "spare:ab" in host.gpus())
    assert host.gpus() == {"two:a": 0, "spare:ab": 1}


def test_a_worker_whose_cuda_is_broken_is_named(host):
    host.start("one:broken")
    with pytest.raises(JobError, match=r"one:broken can't list its GPUs.*CUDA unknown error"):
        host.wait_for(host.gpus)
