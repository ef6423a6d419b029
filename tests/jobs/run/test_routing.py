"""Several hosts. In all tests but the last they are stand-ins, on a clock that the test moves."""

import threading
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.cluster.workers import MODEL, Worker
from mmbatch.jobs.run import driver
from mmbatch.jobs.run.feeding import router
from mmbatch.jobs.run.feeding.backlog import Backlog
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import ItemKeys, hash_fields
from mmbatch.pipeline.protocol import StoreContents
from mmbatch.pipeline.request import HashedItem, Item, Request, distinct_items
from mmbatch.pipeline.settings import ImageSettings, VideoSettings
from mmbatch.pipeline.store.key_filter import KeyFilter, Probes
from tests.support.media import photo

KEYS = ItemKeys("model", "float32", {}, ImageSettings(), VideoSettings())
ITEMS = [Item("image", hash_fields(str(number))) for number in range(1200)]


def request(*items, question=""):
    parts = [*(HashedItem(item, "image") for item in items), question]
    return Request(hash_fields(question, *(i.digest for i in items)), b"", [Message("user", parts)])


def questions(items):
    return [request(item, question=question) for item in items for question in "ab"]


def filter_of(items, most_bytes=1 << 20):
    return KeyFilter([KEYS(item.modality, item.identity) for item in items], len(items), most_bytes)


class Queue(deque):
    parcel_requests = 256

    @property
    def has_more(self):
        return bool(self)

    def next_parcel(self, most_items, enough_requests):
        count = min(len(self), enough_requests, self.parcel_requests)
        return [self.popleft() for _ in range(count)]


class Hosts:
    def __init__(self):
        self.now = 0.0
        self.present = []
        self.calls = Counter()
        self.queue = Queue()
        self.backlog = Backlog(self.queue)
        self._replicas = {}

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def workers(self, role):
        return list(self.present)

    def add(self, stored=(), evicted=(), store=None, remote=True):
        """All have one address, as on loopback."""
        worker = Worker(MODEL, str(len(self._replicas)), "tcp://127.0.0.1:1")

        def reply(name, value):
            self.calls[name] += 1
            return SimpleNamespace(result=lambda: value)

        contents = StoreContents(KEYS, filter_of(stored), filter_of(evicted))
        self._replicas[worker] = SimpleNamespace(
            cluster=self,
            worker=worker,
            setup=SimpleNamespace(remote=remote, server=None),
            store_identity=lambda: reply("identity", hash_fields(store or worker.name)),
            store_contents=lambda most_bytes: reply("contents", contents),
        )
        self.present.append(worker)
        return worker

    def join(self, *workers):
        for worker in workers or self.present:
            self.backlog.join(self._replicas[worker])

    def take(self, worker):
        return self.backlog.next_parcel(16, 32, worker)

    def take_all(self, worker):
        taken = []
        while parcel := self.take(worker):
            taken += parcel
        return taken

    def take_in_turns(self):
        """Gives each worker's parcels."""
        parcels = {worker: [] for worker in self.present}
        while self.backlog.has_more:
            self.now += 0.01
            for worker in self.present:
                parcels[worker].append(self.take(worker))
        return list(parcels.values())


@pytest.fixture
def hosts(monkeypatch):
    hosts = Hosts()
    monkeypatch.setattr(router, "time", hosts)
    return hosts


def items_in(parcels):
    return [item for parcel in parcels for item in distinct_items(parcel)]


def test_items_go_to_their_host_and_new_ones_to_any(hosts):
    for number in range(4):
        hosts.add(ITEMS[number:1000:4])
    hosts.queue += [*questions(ITEMS), request(question="no item")]
    hosts.join()
    by_host = hosts.take_in_turns()
    for number, parcels in enumerate(by_host):
        items = set(items_in(parcels))
        assert len(set(ITEMS[number:1000:4]) - items) <= 2  # filters err a little
        assert items & set(ITEMS[1000:])
        assert max(map(len, parcels)) == 32
    everyone = [parcel for parcels in by_host for parcel in parcels]
    assert sorted(items_in(everyone)) == sorted(ITEMS)  # each in one parcel only
    assert sum(map(len, everyone)) == 2401


def test_most_items_decide_and_an_evicted_one_counts_least(hosts):
    logo, a, b, c, d = ITEMS[:5]
    first = hosts.add([logo, a, b], evicted=[c])
    second = hosts.add([logo, c], evicted=[d])
    hosts.join()
    hosts.queue += [request(logo, c), request(d), request(logo, a), request(c, a, b)]
    expected = list(hosts.queue)
    assert (hosts.take_all(first), hosts.take_all(second)) == (expected[2:], expected[:2])


@pytest.mark.parametrize(("replicas", "remote"), [(1, True), (4, False)])
def test_a_single_host_is_asked_nothing(hosts, replicas, remote):
    for _ in range(replicas):
        hosts.add(ITEMS, remote=remote)
    hosts.queue += questions(ITEMS)
    hosts.join()
    assert (len(hosts.take(hosts.present[0])), len(hosts.queue), hosts.calls) == (32, 2368, {})


def test_replicas_of_one_store_go_back_to_the_queue(hosts):
    first, _ = (hosts.add(ITEMS, store="shared") for _ in range(2))
    hosts.queue += questions(ITEMS)
    hosts.join()
    for _ in range(9):
        hosts.take(first)
    assert (len(hosts.queue), hosts.calls["contents"]) == (2400 - 9 * 32, 1)


@pytest.mark.parametrize("second_comes", [True, False])
def test_the_first_replica_leaves_its_misses_to_those_that_are_loading(hosts, second_comes):
    first = hosts.add(ITEMS[0:100:2])
    second = hosts.add(ITEMS[1:100:2])
    hosts.queue += questions(ITEMS[:100])
    hosts.join(first)
    assert hosts.take_all(first) == questions(ITEMS[0:100:2])
    if second_comes:
        hosts.join(second)
        assert hosts.take(first) == []
    else:
        hosts.now += router.LOADING_SECONDS
    assert hosts.take_all(second if second_comes else first) == questions(ITEMS[1:100:2])


def test_nobody_waits_for_others_to_load_if_the_dataset_is_new(hosts):
    first = hosts.add(ITEMS[100:])
    hosts.add()
    hosts.queue += questions(ITEMS[:100])
    hosts.join(first)
    assert len(hosts.take_all(first)) == 200


@pytest.mark.parametrize("holder_works", [True, False])
def test_an_idle_replica_helps_with_a_long_subqueue(hosts, holder_works):
    holder = hosts.add(ITEMS)
    idle = hosts.add()
    hosts.join()
    hosts.queue += questions(ITEMS)
    assert hosts.take(idle) == []
    hosts.join(idle)
    assert hosts.now >= router.IDLE_SECONDS  # so that its feeder does not spin
    hosts.now += router.LONG_WAIT_SECONDS
    if holder_works:
        hosts.take(holder)
    assert hosts.take(idle)


def test_a_short_subqueue_is_left_to_its_host(hosts):
    holder = hosts.add(ITEMS)
    idle = hosts.add()
    hosts.join()
    hosts.queue += questions(ITEMS[:80])
    assert hosts.take(idle) == []
    for _ in range(4):
        hosts.now += 5
        hosts.take(holder)
    assert (hosts.take(idle), hosts.backlog.has_more) == ([], True)


def test_waiting_for_the_scan_does_not_make_a_host_look_slow(hosts):
    holder = hosts.add(ITEMS)
    idle = hosts.add()
    hosts.join()
    for start in range(0, 300, 100):
        hosts.now += 60
        split = questions(ITEMS[start : start + 100])
        hosts.queue += split
        assert hosts.take(idle) == []
        assert hosts.take_all(holder) == split


def test_full_subqueues_stop_the_reading_and_keep_nobody_idle(hosts, monkeypatch):
    monkeypatch.setattr(router, "WAITING_BYTES", 1 << 20)
    hosts.add(ITEMS)
    idle = hosts.add()
    hosts.join()
    hosts.queue += questions(ITEMS)
    assert (len(hosts.take(idle)), len(hosts.queue)) == (32, 2400 - 512)


def test_parcels_of_large_media_stay_small(hosts):
    first = hosts.add(ITEMS[0::2])
    hosts.add(ITEMS[1::2])
    hosts.join()
    hosts.queue.parcel_requests = 4
    hosts.queue += questions(ITEMS)
    assert len(hosts.take(first)) == 4


def test_hosts_that_go_and_come(hosts):
    stays, goes = (hosts.add(ITEMS[number:300:3]) for number in range(2))
    hosts.join()
    hosts.queue += questions(ITEMS[:300])
    taken = hosts.take(stays) + hosts.take(goes)
    hosts.present.remove(goes)
    comes = hosts.add(ITEMS[2:300:3])
    hosts.join(comes)
    taken += hosts.take_all(stays)
    assert not set(distinct_items(taken)) & set(ITEMS[2:300:3])
    taken += hosts.take_all(comes)
    assert sorted(one.hash for one in taken) == sorted(one.hash for one in questions(ITEMS[:300]))
    assert not hosts.backlog.has_more


def test_a_filter_without_room_leaves_keys_out_and_claims_no_others():
    small = filter_of(ITEMS[:600], most_bytes=400)
    found = small.has(Probes(KEYS(item.modality, item.identity) for item in ITEMS))
    assert (small.size, found[:200].all()) == (400, True)
    assert found[200:].sum() < 20


class TwoHosts(InlineCluster):
    """Two real replicas in this process, each with a store of its own."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._one_call = threading.Lock()

    def workers(self, role):
        if role == MODEL:
            return [Worker(MODEL, "a"), Worker(MODEL, "b")]
        return super().workers(role)

    def submit(self, setup, worker, *args, **keys):
        if worker:
            setup = replace(setup, store=self._folder / worker.name)
        with self._one_call:
            return super().submit(setup, worker, *args, **keys)


def test_a_job_finds_every_item_on_the_host_that_holds_it(jobs, tmp_path, monkeypatch):
    rows = [{"image": photo(seed), "question": "A cat?"} for seed in range(12)]
    jobs.run(rows[0::2], store=tmp_path / "a", max_tokens=1)
    jobs.run(rows[1::2], store=tmp_path / "b", max_tokens=1)
    monkeypatch.setattr(router, "LOADING_SECONDS", 600)  # however slow this machine is
    monkeypatch.setattr(router, "LONG_WAIT_SECONDS", 600)
    monkeypatch.setattr(driver, "start_cluster", lambda *args: TwoHosts(tmp_path))
    report = jobs.run(rows, scheduler="stand-in", max_tokens=1).report
    assert (report["rows_answered"], report["store_hits"], report["media_encoded"]) == (12, 12, 0)
