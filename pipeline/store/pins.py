"""Pins: which entries live processes are about to use."""

import os
import uuid
from collections.abc import Iterable
from typing import Any

import msgpack
import psutil

from mmbatch.models.inputs.layout import ItemKey


def new_pin() -> bytes:
    return uuid.uuid4().bytes


def add_pin(txn: Any, table: Any, pin: bytes, keys: Iterable[ItemKey]) -> None:
    """The keys may be present, or still to come."""
    record = [os.getpid(), psutil.Process().create_time(), list(keys)]
    txn.put(pin, msgpack.packb(record), db=table)


def pinned_keys(txn: Any, table: Any) -> set[ItemKey]:
    """Every pinned key. Pins of processes that died are dropped on the way."""
    keys: set[ItemKey] = set()
    for pin, record in list(txn.cursor(table)):
        pid, started, pin_keys = msgpack.unpackb(record)
        if _is_alive(pid, started):
            keys.update(pin_keys)
        else:
            txn.delete(pin, db=table)
    return keys


def _is_alive(pid: int, started: float) -> bool:
    """The start time tells the process from a later one with the same id."""
    try:
        return abs(psutil.Process(pid).create_time() - started) < 2
    except psutil.Error:
        return False
