"""Jobs on 400 items of 1,000 bytes, with room for 70% of them."""

import random
import uuid
from contextlib import closing, contextmanager

import lmdb
import pytest

from mmbatch.models.inputs.layout import ItemLayout
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.store import eviction, periods
from mmbatch.pipeline.store.environment import EVICTED, PERIODS
from mmbatch.pipeline.store.periods import StoreRun
from mmbatch.pipeline.store.store import Store, packed_layout

LAYOUT = ItemLayout((), ())
ENTRY = (LAYOUT, bytes(1000 - len(packed_layout(LAYOUT))))
ITEMS = [hash_fields(str(number)) for number in range(400)]
OTHERS = [hash_fields(f"other {number}") for number in range(400)]
ROOM = 280
PARCEL = 8


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    lmdb_open = lmdb.open
    monkeypatch.setattr(lmdb, "open", lambda *args, **keys: lmdb_open(*args, **keys, sync=False))


@contextmanager
def opened(folder, room=ROOM, run_id=None, dataset=None, item_count=None):
    run_id = run_id or uuid.uuid4().hex
    run = StoreRun(run_id, (dataset or run_id).encode(), item_count)
    with closing(Store(folder, room * 1000, run)) as store:
        yield store
        store.release_all()
        assert store.usage().size <= room * 1000


def use(store, keys, parcel=PARCEL):
    """Gives the share of hits. As in a run, three parcels are pinned at a time."""
    hits = 0
    pins = []
    for start in range(0, len(keys), parcel):
        wanted = keys[start : start + parcel]
        pin, found = store.look_up(wanted)
        hits += len(found)
        store.put({key: ENTRY for key in wanted if key not in found})
        assert store.layouts(wanted).keys() == set(wanted)
        pins.append(pin)
        if len(pins) == 3:
            store.release(pins.pop(0))
    store.release(*pins)
    return hits / len(keys)


def job(folder, keys, parcel=PARCEL, **settings):
    with opened(folder, **settings) as store:
        return use(store, keys, parcel)


def shuffled(keys, seed=0):
    return random.Random(seed).sample(keys, len(keys))


@pytest.mark.parametrize("dataset", ["same", None])
@pytest.mark.parametrize("parcel", [PARCEL, 64])
def test_later_jobs_hit_in_any_order(tmp_path, parcel, dataset):
    job(tmp_path, ITEMS, parcel, dataset=dataset)
    for order in (ITEMS, ITEMS, ITEMS[::-1], ITEMS[::-1], shuffled(ITEMS)):
        assert job(tmp_path, order, parcel, dataset=dataset) >= 0.65


def test_a_new_dataset_replaces_the_old_one_and_the_old_one_can_return(tmp_path):
    job(tmp_path, ITEMS)
    for dataset in (OTHERS[:250], ITEMS[:250], OTHERS[:250]):
        job(tmp_path, dataset)
        assert job(tmp_path, dataset) == 1


def test_an_item_in_common_does_not_keep_a_new_dataset_out(tmp_path):
    job(tmp_path, ITEMS)
    job(tmp_path, [ITEMS[-1], *OTHERS[:250]])
    assert job(tmp_path, OTHERS[:250]) == 1


def test_a_dataset_that_comes_back_is_not_mistaken_for_the_one_in_the_store(tmp_path):
    job(tmp_path, ITEMS)
    job(tmp_path, OTHERS)
    job(tmp_path, ITEMS)
    assert job(tmp_path, ITEMS) >= 0.65


@pytest.mark.parametrize(("dataset", "fewest"), [("nightly", 0.65), (None, 0.35)])
def test_a_job_on_what_many_nights_encoded(tmp_path, dataset, fewest):
    """If each night had its own input, only the misses that come before any sign do harm."""
    for start in range(0, 400, 40):
        job(tmp_path, ITEMS[start : start + 40], dataset=dataset)
    assert job(tmp_path, ITEMS) >= fewest


def test_a_store_that_an_earlier_release_filled_is_served(tmp_path):
    job(tmp_path, ITEMS)
    with lmdb.open(str(tmp_path), max_dbs=2) as file, file.begin(write=True) as txn:
        for table in (EVICTED, PERIODS):
            txn.drop(file.open_db(table.encode(), txn=txn))
    first, second = job(tmp_path, ITEMS), job(tmp_path, ITEMS)
    assert first >= 0.35 and second >= 0.65


def test_a_run_that_passes_over_its_items_again_hits(tmp_path):
    with opened(tmp_path) as store:
        assert min([use(store, ITEMS) for _ in range(3)][1:]) >= 0.65


def test_an_item_that_was_just_used_stays_while_earlier_entries_are_spared(tmp_path):
    job(tmp_path, ITEMS)
    with opened(tmp_path) as store:
        for start in range(0, 100, 10):
            assert [use(store, ITEMS[start : start + 10]) for _ in range(2)] == [0, 1]


def test_a_part_that_fits_is_kept_whole(tmp_path):
    job(tmp_path, ITEMS)
    job(tmp_path, ITEMS[:200], item_count=200)
    assert job(tmp_path, ITEMS[:200]) == 1


def test_a_part_whose_size_is_unknown_is_kept_whole_once_it_has_come_twice(tmp_path):
    job(tmp_path, ITEMS, dataset="same")
    shares = [job(tmp_path, ITEMS[:200], dataset="same") for _ in range(3)]
    assert shares[0] < 0.5 and shares[2] == 1


def test_shards_that_take_turns_on_one_store_hit(tmp_path):
    for night in range(3):
        shares = [job(tmp_path, ITEMS[shard::4], dataset="sharded") for shard in range(4)]
        assert night == 0 or sum(shares) / 4 >= 0.6


def test_a_job_after_one_that_made_several_passes_hits(tmp_path):
    with opened(tmp_path) as store:
        use(store, ITEMS)
        use(store, ITEMS[:120])
    assert job(tmp_path, ITEMS) >= 0.65


@pytest.mark.parametrize("run_ids", [("one", "one"), ("one", "two")], ids=["replicas", "runs"])
def test_two_at_once(tmp_path, run_ids):
    job(tmp_path, ITEMS)
    for name in ("second", "third"):
        with (
            opened(tmp_path, run_id=name + run_ids[0]) as first,
            opened(tmp_path, run_id=name + run_ids[1]) as second,
        ):
            shares = []
            for start in range(0, 400, 2 * PARCEL):
                shares.append(use(first, ITEMS[start : start + PARCEL]))
                shares.append(use(second, ITEMS[start + PARCEL : start + 2 * PARCEL]))
        assert sum(shares) / len(shares) >= 0.65


def test_a_lower_size_holds_from_the_first_parcel(tmp_path):
    job(tmp_path, ITEMS, room=1000)
    with opened(tmp_path) as store:
        use(store, ITEMS[:PARCEL])
        assert store.usage().entries == ROOM
        assert use(store, ITEMS[PARCEL:]) >= 0.65


def test_what_it_remembers_is_bounded_and_the_latest_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "FEWEST_EVICTIONS", 0)
    monkeypatch.setattr(eviction, "EVICTIONS_PER_ENTRY", 2)
    monkeypatch.setattr(periods, "MOST_PERIODS", 2)
    for name in range(3):
        job(tmp_path, [hash_fields(str(name), key) for key in OTHERS])
    job(tmp_path, ITEMS)
    assert job(tmp_path, ITEMS) >= 0.65
    with opened(tmp_path) as store:
        tables = store._tables
        count = store._environment.read(lambda txn: txn.stat(tables[EVICTED])["entries"])
        assert ROOM < count <= 2 * (ROOM + 3 * PARCEL)
        assert store._environment.read(lambda txn: txn.stat(tables[PERIODS])["entries"]) == 2
