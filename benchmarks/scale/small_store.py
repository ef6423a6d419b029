"""A second job on a store that has room for 70% of the items, with the real stages."""

import re

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note
from benchmarks.scale.processes import Host, report_of

ITEMS = (4_000, 16_000)  # fewer and more than a run queues before it starts the model
WEIGHED_ITEMS = 2_000
ROOM = 0.7


def small_store(bench: Bench) -> None:
    with Host(bench.folder, instant=False) as host:
        item_bytes = _item_bytes(bench, host)
        for items in map(bench.scaled, ITEMS):
            file = data.in_parquet(bench.folder, items, data.thumbnail)
            store = f"store-{items}"
            keys = {"store": store, "store_size": int(ROOM * items * item_bytes), "max_tokens": 1}
            host.run(file, bench.new_output(), **keys).finish()
            held, _ = _contents(host, store)
            note(f"after the first job, the store holds {held:,} items, {held / items:.0%}")
            output = bench.new_output()
            host.run(file, output, prompt="{image}Describe it.", **keys).finish()
            hits = report_of(output)["store_hits"]
            bench.verdict(
                f"second job on a store with room for {ROOM:.0%}: "
                f"{hits:,} hits of {items:,}, {hits / items:.0%}",
                "60%",
                hits >= 0.6 * items,
            )


def _item_bytes(bench: Bench, host: Host) -> float:
    file = data.in_parquet(bench.folder, WEIGHED_ITEMS, data.thumbnail)
    host.run(file, bench.new_output(), store="whole", max_tokens=1).finish()
    items, megabytes = _contents(host, "whole")
    return (megabytes - 0.05) * 1e6 / items  # the least that rounds to it


def _contents(host: Host, store: str) -> tuple[int, float]:
    """Its number of items, and their size in MB."""
    stats = host.python("-m", "mmbatch", "store", "stats", "--store", store).finish()
    ((items, megabytes),) = re.findall(r"Entries: (\d+) \((.+) MB", stats.printed.replace(",", ""))
    return int(items), float(megabytes)
