from contextlib import closing

import pyarrow as pa
from pydantic import ByteSize, TypeAdapter

from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.feeding.store_fit import SAMPLE_ITEMS, StoreFit, size_advice
from mmbatch.jobs.run.scanning import sizes
from mmbatch.jobs.spec.load import load_job
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.protocol import StoreLookup, StoreUse
from mmbatch.pipeline.stages import device_backend
from mmbatch.pipeline.store.key_filter import Probes
from mmbatch.pipeline.store.periods import StoreRun
from mmbatch.pipeline.store.store import Store
from tests.pipeline.store.test_eviction import ITEMS, job
from tests.support.jobs import questions


def lookup(store, numbers, capacity):
    by_key = {hash_fields(str(number)): 1000 for number in numbers}
    return StoreLookup(b"", {}, {}, StoreUse(store, capacity, by_key))


def plan_of(jobs, rows, **keys):
    return plan_job(load_job(jobs.settings(input=pa.Table.from_pylist(rows), **keys), {}))


def test_the_fullest_store_decides_and_an_item_counts_once():
    fit = StoreFit()
    for store, numbers in [(b"a", range(100)), (b"a", range(50, 123)), (b"b", range(200, 300))]:
        fit.watch(lookup(store, numbers, capacity=110_000))
    assert fit.report() == {"store_size_needed": 130_000, "store_too_small": True}
    fit.watch(lookup(b"a", [], capacity=123_000))
    assert not fit.report()["store_too_small"]


def test_many_items_are_sampled():
    fit = StoreFit()
    for start in range(0, 50_000, 250):
        fit.watch(lookup(b"a", range(start, start + 250), capacity=1))
    assert 50e6 <= fit.report()["store_size_needed"] <= 55e6
    assert len(fit._by_store[b"a"]._sizes) <= SAMPLE_ITEMS


def test_a_store_tells_what_it_has_and_who_it_is(tmp_path):
    job(tmp_path / "one", ITEMS)
    (tmp_path / "link").symlink_to(tmp_path / "one")
    with (
        closing(Store(tmp_path / "one", 0)) as one,
        closing(Store(tmp_path / "link", 0)) as same,
        closing(Store(tmp_path / "other", 0)) as other,
    ):
        assert one.identity == same.identity != other.identity
        stored, evicted = (each.has(Probes(ITEMS)) for each in one.key_filters(1 << 20))
    assert stored[120:].all() and evicted[:120].all()
    assert stored[:120].sum() + evicted[120:].sum() <= 2


def test_a_second_job_hits_and_the_advised_size_holds_all(jobs):
    rows = questions(20, 1)
    needed = jobs.run(rows, store=jobs.folder / "large", max_tokens=1).report["store_size_needed"]
    with closing(Store(jobs.folder / "large", 10**9)) as store:
        size = store.usage().size
    assert size <= needed <= 1.2 * size
    plan = plan_of(jobs, rows, store_size=size // 2)
    assert size <= plan["store_size_needed"] <= 1.2 * size
    assert size_advice(plan["store_size_needed"]) in plan["advice"]

    def run(prompt, store_size):
        return jobs.run(rows, prompt="{image}" + prompt, store_size=store_size, max_tokens=1).report

    reports = [run(prompt, size * 7 // 10) for prompt in ("A cat?", "A car?", "A cart?")]
    assert [report["store_hits"] >= 12 for report in reports] == [False, True, True]
    assert all(report["store_too_small"] for report in reports)
    advised = size_advice(reports[-1]["store_size_needed"]).split("store_size: ")[1].split("`")[0]
    reports = [run(prompt, TypeAdapter(ByteSize).validate_python(advised)) for prompt in "AB"]
    assert (reports[1]["store_hits"], reports[1]["store_too_small"]) == (20, False)


def test_a_second_job_hits_while_its_scan_goes_on(jobs, monkeypatch):
    item_counts = []

    def watched(run_id, dataset, item_count):
        item_counts.append(item_count)
        return StoreRun(run_id, dataset, item_count)

    monkeypatch.setattr(device_backend, "StoreRun", watched)
    monkeypatch.setattr(sizes, "FIRST_ROWS", 2)
    monkeypatch.setattr(sizes, "MOST_ROWS", 2)
    rows = questions(30, 1)
    needed = plan_of(jobs, rows)["store_size_needed"]
    keys = {"store_size": needed * 7 // 10, "scratch_size": 6 * len(rows[0]["image"])}
    jobs.run(rows, max_tokens=1, **keys)
    report = jobs.run(rows, prompt="{image}A cat?", max_tokens=1, **keys).report
    assert item_counts == [None, None]
    assert report["store_hits"] >= 18
