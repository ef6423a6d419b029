"""The replica is kept at work, and the report says what held the run back."""

import os
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from mmbatch.jobs.cluster import local, room
from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.report.summary import summarise
from mmbatch.jobs.run import driver
from mmbatch.jobs.run.bottleneck import bottleneck
from mmbatch.jobs.run.feeding import parcel_sizes
from mmbatch.jobs.run.feeding.decode_pool import DecodePool
from mmbatch.jobs.run.feeding.dispatch import Fed
from mmbatch.jobs.run.stats import RunStats
from mmbatch.pipeline.protocol import Encoded, Generated, Prepared
from tests.support.jobs import assert_matches, chat_of, questions


def one_round(decode, encode, generate, seconds, *, start=0.0, store=0.0):
    encoded = Encoded(Prepared(seconds=decode), [], {}, 0, encode, store_seconds=store)
    return [encoded, Generated(seconds=generate), Fed(start, start + seconds)]


def pool_sizes(rounds, device="cuda", chosen=None, replicas=1, items=10**6, most=14):
    sizes = []
    cluster = SimpleNamespace(
        begin=lambda replicas, workers: sizes.append(workers), room_for_decoders=lambda: most
    )
    pool = DecodePool(cluster, chosen)
    pool.start(device, replicas, items)
    for events in rounds:
        for event in events:
            pool.watch(event, items=0)
    return sorted(set(sizes))


STARVED = one_round(decode=8, encode=0.5, generate=0.5, seconds=2)
BUSY = one_round(decode=8, encode=1, generate=1, seconds=2)


def test_the_pool_grows_to_the_measured_need():
    assert pool_sizes([STARVED, STARVED]) == [1, 4, 10]
    assert pool_sizes([BUSY, BUSY]) == [1, 4]
    assert pool_sizes([STARVED], replicas=2, most=60) == [1, 8]
    assert pool_sizes([STARVED, STARVED], replicas=2, most=60) == [1, 8, 20]


def test_a_long_scan_gets_the_cores_of_the_idle_model(described, monkeypatch):
    described.host(cores=4)
    orders = []
    monkeypatch.setattr(local, "more_decoders_in_memory", lambda pid: 100)
    cluster = local.LocalDaskCluster.__new__(local.LocalDaskCluster)
    cluster._supervisor = SimpleNamespace(pid=0, order=orders.append)
    cluster._counts = {"model": 1, "decode": 1}
    assert cluster.room_for_decoders() == 2
    DecodePool(cluster, None).grow_for_scan()
    assert orders == [f"start decode {number} 1" for number in (1, 2, 3)]


def test_the_pool_keeps_to_its_limits(described):
    described.host(cores=16)
    assert pool_sizes([STARVED], most=6) == [1, 4, 6]
    assert pool_sizes([STARVED], most=0) == [1]
    assert pool_sizes([STARVED], items=170) == [1, 4, 5]
    assert pool_sizes([STARVED], chosen=2) == [2]
    assert pool_sizes([STARVED], device="cpu") == [1]


def test_on_a_cpu_each_replica_gets_a_decode_worker(described):
    described.host(cores=64)
    assert pool_sizes([STARVED], device="cpu") == [1, 4]
    assert pool_sizes([BUSY] * 8, device="cpu", replicas=8) == [1, 8]
    assert pool_sizes([STARVED] * 8, device="cpu", replicas=8) == [1, 8, 14]
    described.container(cpus=2.5)
    assert pool_sizes([STARVED], device="cpu") == [1]


def test_a_containers_quotas_bound_the_room(described, monkeypatch):
    described.host(cores=64, free_gib=10)
    described.container(cpus=8)
    monkeypatch.setattr(psutil.Process, "children", lambda self: [])
    assert (room.spare_cores(replicas=2), room.spare_cores(replicas=8)) == (5, 0)
    for limit, more in {100: 8, 5: 4, 1: 0}.items():
        described.container(memory_gib=limit)
        assert room.more_decoders_in_memory(os.getpid()) == more


@pytest.fixture
def held_back(monkeypatch):
    def held_back(events, *, total, startup=10, scan=1, **keys):
        monkeypatch.setattr(RunStats, "elapsed", total)
        job = SimpleNamespace(
            **{"scheduler": None, "decode_workers": None} | keys, used_server=None
        )
        with closing(RunStats(0)) as stats:
            stats.seconds |= {"startup": startup, "scan": scan}
            stats.scan_waited = scan
            for event in events:
                stats.count_event(event)
            return bottleneck(stats, job, decode_workers=4)

    return held_back


def test_each_second_goes_to_one_stage(held_back):
    two_replicas = one_round(300, 20, 50, 80) + one_round(300, 20, 70, 100)
    found = held_back(two_replicas + one_round(0, 0, 0, 20, start=80), total=115)
    assert (found["stage"], found["share"]) == ("generate", 0.522)
    expected = {"startup": 9, "scan": 1, "decode": 20, "encode": 20, "generate": 60, "commit": 5}
    assert found["seconds"] == expected


@pytest.mark.parametrize(
    ("events", "keys", "stage", "advice"),
    [
        (one_round(1, 1, 1, 3), {"total": 13}, "startup", "more rows"),
        (one_round(1, 1, 1, 3), {"total": 13, "scan": 9}, "scan", "input"),
        (one_round(1, 1, 1, 3), {"total": 60}, "commit", "`output`"),
        (one_round(1, 80, 9, 100), {}, "encode", "max_pixels"),
        (one_round(1, 80, 9, 100, store=60), {}, "encode", "`store`"),
        (one_round(390, 9, 9, 100), {}, "decode", "more cores"),
        (one_round(390, 9, 9, 100), {"decode_workers": 4}, "decode", "Raise `decode_workers`"),
        (one_round(390, 9, 9, 100), {"scheduler": "tcp://head"}, "decode", "decode=1"),
        (one_round(80, 9, 9, 100), {"scheduler": "inline"}, "decode", "inline"),
        (one_round(40, 9, 9, 100), {}, "decode", "time to spare"),
    ],
)
def test_the_advice_fits_the_cause(held_back, events, keys, stage, advice):
    found = held_back(events, **{"total": 110} | keys)
    assert found["stage"] == stage
    assert advice in found["advice"]


@pytest.mark.parametrize(("seconds", "requests"), [(0.5, 1000), (20, 256)])
def test_only_a_quick_replica_gets_larger_parcels(monkeypatch, seconds, requests):
    monkeypatch.setattr(parcel_sizes.time, "monotonic", lambda: 0)
    sizes = parcel_sizes.ParcelSizes(parcel_sizes.GPU_PACE, setup=None)
    monkeypatch.setattr(parcel_sizes.time, "monotonic", lambda: seconds)
    sizes.note_answers(1000)
    assert sizes.requests == requests


def test_the_report_and_the_summary_name_it(jobs):
    report = jobs.run(questions()).report
    found = report["bottleneck"]
    assert sum(found["seconds"].values()) == pytest.approx(report["seconds"]["total"], abs=0.5)
    assert f"% of the time. {found['advice']}" in summarise(report)
    assert report["decode_workers"] == 1


@pytest.mark.parametrize("prompt", ["{image}{question}", "{question}{image}"])
def test_at_a_gpus_pace_the_replica_always_has_a_next_call(jobs, monkeypatch, prompt):
    """Whenever the driver waits for one of the replica's calls, a later one has been sent."""
    monkeypatch.setattr(driver, "SLOW_PACE", parcel_sizes.GPU_PACE._replace(items=2))
    sent = []
    idle = []
    submit = InlineCluster.submit

    def watched(self, setup, worker, function, *args, **kwargs):
        done = submit(self, setup, worker, function, *args, **kwargs)
        if function.__name__ not in ("look_up", "encode", "generate"):
            return done
        sent.append(function.__name__)
        number = len(sent)

        def result():
            if number == len(sent):
                idle.append(number)
            return done.result()

        return SimpleNamespace(worker=worker, result=result)

    monkeypatch.setattr(InlineCluster, "submit", watched)
    rows = questions(20, 2)
    result = jobs.run(rows, prompt=prompt)
    assert len(sent) >= 30
    assert [number for number in idle if 6 < number < len(sent) - 6] == []
    assert result.report["media_decoded"] == result.report["media_encoded"] == 20
    order = 1 if prompt.startswith("{image}") else -1
    chats = [chat_of(*[row["image"], row["question"]][::order]) for row in rows]
    assert_matches(result, jobs.model, chats)
