"""Pins: which entries live processes are about to use."""

import os
import uuid
from collections.abc import Iterable
from typing import Any

import msgpack
import psutil

from mmbatch.models.inputs.layout import ItemKey


def pin(txn: Any, table: Any, keys: Iterable[ItemKey]) -> bytes:
    """Pin keys, present or still to come, and return the lease that releases them."""
    lease = uuid.uuid4().bytes
    record = [os.getpid(), psutil.Process().create_time(), list(keys)]
    txn.put(lease, msgpack.packb(record), db=table)
    return lease


def pinned_keys(txn: Any, table: Any) -> set[ItemKey]:
    """Every pinned key. Leases of processes that died are dropped on the way."""
    keys: set[ItemKey] = set()
    for lease, record in list(txn.cursor(table)):
        pid, started, leased = msgpack.unpackb(record)
        if _is_alive(pid, started):
            keys.update(leased)
        else:
            txn.delete(lease, db=table)
    return keys


def _is_alive(pid: int, started: float) -> bool:
    try:
        return abs(psutil.Process(pid).create_time() - started) < 2
    except psutil.Error:
        return False
