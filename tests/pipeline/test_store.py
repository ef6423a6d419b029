import subprocess
import sys

import pytest

from mmbatch.models.errors import JobError
from mmbatch.models.layout import ItemLayout, Run
from mmbatch.pipeline.store import environment
from mmbatch.pipeline.store import store as store_module
from mmbatch.pipeline.store.store import Store

LAYOUT = ItemLayout((7, 8, 7), (Run(0, 3, (0, 2)),), "before", "after")
A, B, C = (bytes([letter]) * 32 for letter in b"abc")
OPEN = (
    "import sys, pathlib; from mmbatch.pipeline.store.store import Store;"
    "from mmbatch.models.layout import ItemLayout; store = Store(pathlib.Path(sys.argv[1]), 10**9);"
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


def held(store):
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
    assert held(store) == [A, C]


def test_pins_hold_until_released(store):
    lease, _ = store.look_up([A, B, C])
    put(store, A, B, C)
    assert held(store) == [A, B, C]
    store.release(lease)
    assert held(store) == [B, C]


def test_pins_of_a_dead_process_hold_nothing(store, tmp_path):
    put(store, A)
    subprocess.run(
        [sys.executable, "-c", OPEN + "store.look_up([b'a' * 32])", tmp_path], check=True
    )
    put(store, B, C)
    assert held(store) == [B, C]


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
