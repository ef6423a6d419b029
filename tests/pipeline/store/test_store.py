import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from mmbatch.models.errors import JobError
from mmbatch.models.inputs.layout import ItemLayout, Run
from mmbatch.pipeline.store import environment
from mmbatch.pipeline.store import store as store_module
from mmbatch.pipeline.store.store import Store

LAYOUT = ItemLayout((7, 8, 7), (Run(0, 3, (0, 2)),), "before", "after")
A, B, C = (bytes([letter]) * 32 for letter in b"abc")
OPEN = (
    "import sys, pathlib; from mmbatch.pipeline.store.store import Store;"
    "from mmbatch.models.inputs.layout import ItemLayout;"
    "store = Store(pathlib.Path(sys.argv[1]), 10**9);"
)


@pytest.fixture
def store(tmp_path):
    """Room for two entries of 1,000 bytes."""
    store = Store(tmp_path, 2500)
    yield store
    store.close()


def put(store, *keys):
    for key in keys:
        store.put({key: (LAYOUT, key[:1] * 1000)})


def stored_keys(store):
    return [key for key in (A, B, C) if store.tensors(key)]


def test_round_trip(store):
    put(store, A, A)
    assert store.look_up([A, B])[1] == {A: LAYOUT}
    assert store.tensors(A) == b"a" * 1000
    assert store.usage()[0] == 1
    assert 1000 < store.usage()[1] < 1200


def test_evicts_the_least_recently_used(store):
    put(store, A, B)
    store.release(store.look_up([A])[0])
    put(store, C)
    assert stored_keys(store) == [A, C]


def test_pins_hold_until_released(store):
    pin, _ = store.look_up([A, B, C])
    put(store, A, B, C)
    assert stored_keys(store) == [A, B, C]
    store.release(pin)
    assert stored_keys(store) == [B, C]


def test_pins_of_a_dead_process_hold_nothing(store, tmp_path):
    put(store, A)
    subprocess.run(
        [sys.executable, "-c", OPEN + "store.look_up([b'a' * 32])", tmp_path], check=True
    )
    put(store, B, C)
    assert stored_keys(store) == [B, C]


def test_clear(store):
    put(store, A, B)
    store.clear()
    assert (store.look_up([A, B])[1], store.usage()) == ({}, (0, 0))


def test_follows_growth_by_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "FIRST_MAP_BYTES", 1 << 20)
    store = Store(tmp_path, 10**9)
    store.put({A: (LAYOUT, bytes(3 << 20))})
    write = "store.put({b'b' * 32: (ItemLayout((), ()), bytes(20 << 20))})"
    subprocess.run([sys.executable, "-c", OPEN + write, tmp_path], check=True)
    assert (len(store.tensors(A)), len(store.tensors(B))) == (3 << 20, 20 << 20)
    store.close()


def test_a_damaged_entry_is_a_miss(tmp_path, caplog):
    store = Store(tmp_path, 10**6)
    put(store, A)
    store.close()
    file = tmp_path / "data.mdb"
    file.write_bytes(file.read_bytes().replace(b"a" * 500, b"a" * 499 + b"x"))
    store = Store(tmp_path, 10**6)
    assert store.tensors(A) is None
    assert store.look_up([A])[1] == {}
    assert "damaged" in caplog.text
    store.close()


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "STORE_VERSION", 99)
        Store(tmp_path, 0).close()
    with pytest.raises(JobError, match="format 99"):
        Store(tmp_path, 0)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:5000], lambda data: b"x" * len(data)],
)
def test_a_truncated_or_overwritten_file_is_rebuilt(tmp_path, caplog, damage):
    with closing(Store(tmp_path, 10**9)) as store:
        store.put({A: (LAYOUT, bytes(1 << 20))})
    (tmp_path / "data.mdb").write_bytes(damage((tmp_path / "data.mdb").read_bytes()))
    with closing(Store(tmp_path, 10**9)) as store:
        put(store, B)
        assert stored_keys(store) == [B]
    assert "starts afresh" in caplog.text


def test_a_network_mount_is_refused(tmp_path, monkeypatch):
    mounts = {"/": "nfs4", f"{tmp_path}/local": "ext4"}
    listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    Store(tmp_path / "local" / "store", 0).close()
    with pytest.raises(JobError, match=r"network filesystem \(nfs4\).*local disk"):
        Store(tmp_path / "local-not", 0)


CHURN = """
import random
store.capacity, rng = 200_000, random.Random(sys.argv[2])
for _ in range(200):
    key = bytes([rng.randrange(40)]) * 32
    pin, found = store.look_up([key])
    if not found:
        store.put({key: (ItemLayout((), ()), key * 1000)})
    assert store.tensors(key) == key * 1000
    store.release(pin)
"""


def test_processes_that_evict_each_others_entries_keep_what_they_pinned(tmp_path, background):
    jobs = [
        background.start(sys.executable, "-c", OPEN + CHURN, tmp_path, seed, stderr=subprocess.PIPE)
        for seed in range(3)
    ]
    assert [(job.communicate()[1], job.returncode) for job in jobs] == [(b"", 0)] * 3
    with closing(Store(tmp_path, 10**9)) as store:
        assert store.drop_damaged() == 0
        assert 0 < store.usage()[1] <= 200_000


def test_the_file_shrinks_only_when_nobody_else_has_it(tmp_path, background):
    with closing(Store(tmp_path, 10**9)) as store:
        store.put({A: (LAYOUT, bytes(4 << 20))})
        store.clear()
        put(store, B)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        other = background.start(
            sys.executable, "-uc", OPEN + "print(); input()", tmp_path, **pipes
        )
        other.stdout.readline()
        assert not store.compact()
        other.communicate(b"\n")
        assert store.compact()
        assert stored_keys(store) == [B]
    assert (tmp_path / "data.mdb").stat().st_size < 1 << 20
