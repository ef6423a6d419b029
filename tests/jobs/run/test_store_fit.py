from contextlib import closing

from pydantic import ByteSize, TypeAdapter

from mmbatch.jobs.run.feeding.store_fit import SAMPLE_ITEMS, StoreFit, size_advice
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.protocol import StoreLookup, StoreUse
from mmbatch.pipeline.store.key_filter import Probes
from mmbatch.pipeline.store.store import Store
from tests.pipeline.store.test_eviction import ITEMS, job
from tests.support.jobs import questions


def lookup(store, numbers, capacity):
    sizes = {hash_fields(str(number)): 1000 for number in numbers}
    return StoreLookup(b"", {}, {}, StoreUse(store, capacity, sizes))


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

    def run(prompt, store_size):
        return jobs.run(rows, prompt="{image}" + prompt, store_size=store_size, max_tokens=1).report

    reports = [run(prompt, size * 7 // 10) for prompt in ("A cat?", "A car?", "A cart?")]
    assert [report["store_hits"] >= 12 for report in reports] == [False, True, True]
    assert all(report["store_too_small"] for report in reports)
    advised = size_advice(reports[-1]["store_size_needed"]).split("store_size: ")[1].split("`")[0]
    reports = [run(prompt, TypeAdapter(ByteSize).validate_python(advised)) for prompt in "AB"]
    assert (reports[1]["store_hits"], reports[1]["store_too_small"]) == (20, False)
