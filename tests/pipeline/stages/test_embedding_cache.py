"""The store is written behind the engine's back, and fresh embeddings go straight to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from unittest.mock import MagicMock

import pytest
import torch

from mmbatch import RunError
from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models import hardware
from mmbatch.models.inputs.layout import ItemLayout
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.stages import embedding_cache
from mmbatch.pipeline.stages.embedding_cache import EmbeddingCache
from mmbatch.pipeline.store import write_queue
from mmbatch.pipeline.store.store import Store
from tests.support.jobs import assert_matches, chat_of, questions
from tests.support.processes import write_job

A, B, C = (bytes([letter]) * 32 for letter in b"abc")
LAYOUT = ItemLayout((), ())


def entries(*keys):
    """Each of 1,000 bytes."""
    return {key: (LAYOUT, {"embeddings": torch.full((250,), float(key[0]))}) for key in keys}


@contextmanager
def opened(folder, capacity=10**9):
    with (
        closing(Store(folder, capacity)) as store,
        closing(EmbeddingCache(store, keep_fresh=True)) as cache,
    ):
        yield cache


@contextmanager
def slow_disk():
    """The writer stops inside its transaction, until the block ends. Gives when it is there."""
    inside = threading.Event()
    go_on = threading.Event()
    write = Store._write

    def held(*arguments):
        inside.set()
        assert go_on.wait(20), "the engine's thread waited for the disk"
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "_write", held)
        try:
            yield inside
        finally:
            go_on.set()


def test_new_items_pass_while_the_disk_is_busy(tmp_path):
    with opened(tmp_path) as cache:
        with slow_disk() as inside:
            for key in (A, B):
                pin, layouts = cache.look_up([key])
                new = entries(key)
                cache.put(new)
                inside.wait()
                assert layouts == {}
                assert cache.embeddings(key) is new[key][1]
                cache.release(pin)
            assert cache.embeddings(B) is not new[B][1]  # it has left the device
            assert cache.embeddings(B)["embeddings"].tolist() == [98] * 250
            assert cache.store.usage().entries == 0
        cache.flush()
        assert (cache.store.usage().entries, cache.store.pinned_count()) == (2, 0)


def test_a_look_up_sees_what_is_queued_and_its_pin_holds(tmp_path, monkeypatch):
    go_on = threading.Event()
    put = Store.put
    monkeypatch.setattr(Store, "put", lambda *arguments: go_on.wait(20) and put(*arguments))
    with opened(tmp_path, capacity=0) as cache:
        first, _ = cache.look_up([A, B])
        cache.put(entries(A, B))
        cache.release(first)
        second, layouts = cache.look_up([A, C])
        go_on.set()
        cache.flush()
        assert layouts == cache.store.layouts([A, B, C]) == {A: LAYOUT}
        cache.release(second)
        cache.flush()
        assert cache.store.usage() == (0, 0)


def test_fresh_embeddings_are_bounded_and_stay_while_a_pin_names_them(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_cache, "FRESH_BYTES", 2500)
    new = entries(A, B, C)
    with opened(tmp_path) as cache:

        def fresh():
            return [key for key in new if cache.embeddings(key) is new[key][1]]

        first, _ = cache.look_up([A, B, C])
        cache.look_up([B])
        cache.put(new)
        assert fresh() == [A, B]
        assert cache.embeddings(C)["embeddings"].tolist() == [99] * 250
        cache.release(first)
        assert fresh() == [B]
        cache.release_all()
        assert (fresh(), cache.store.pinned_count()) == ([], 0)


def test_a_full_queue_waits_for_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(write_queue, "QUEUED_BYTES", 2500)
    with opened(tmp_path) as cache, ThreadPoolExecutor(1) as thread:
        with slow_disk():
            cache.put(entries(A))
            cache.put(entries(B))
            third = thread.submit(cache.put, entries(C))
            with pytest.raises(TimeoutError):
                third.result(0.2)
        third.result()
    with closing(Store(tmp_path, 10**9)) as store:
        assert store.usage().entries == 3  # closing wrote the rest


def test_a_run_reads_nothing_back_that_it_encoded(jobs, monkeypatch):
    monkeypatch.setattr(write_queue.WriteQueue, "tensors", lambda *arguments: pytest.fail("read"))
    rows = questions(5, 2)
    chats = [chat_of(row["image"], row["question"]) for row in rows]
    assert_matches(jobs.run(rows), jobs.model, chats)


@pytest.mark.parametrize("mode", [Mode.ANSWER, Mode.ENCODE])
def test_an_error_in_the_last_write_ends_the_run(jobs, monkeypatch, mode):
    flushing = threading.Event()
    submit = InlineCluster.submit

    def watched(self, setup, worker, function, *args, **kwargs):
        if function.__name__ == "flush":
            flushing.set()
        return submit(self, setup, worker, function, *args, **kwargs)

    def full(*arguments):
        flushing.wait(20)
        raise OSError("No space left on device")

    monkeypatch.setattr(InlineCluster, "submit", watched)
    monkeypatch.setattr(Store, "_write", full)
    with pytest.raises(RunError, match=r"The store at .* failed: No space left"):
        run_job(load_job(write_job(jobs, questions(1, 1), progress=False), {}), mode)


def test_only_the_caller_of_its_result_waits_for_a_copy_to_the_host(monkeypatch):
    cuda = MagicMock()
    cuda.stream.return_value = nullcontext()
    rows = cuda.rows
    flags = torch.ones(2)
    monkeypatch.setattr(hardware, "_copy_stream", lambda device, direction: cuda.copying)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "empty", cuda.empty)
    wait = hardware.start_copy_to_host({"flags": flags, "rows": rows})
    assert [name for name, _, _ in cuda.mock_calls if "__" not in name] == [
        *("current_stream", "copying.wait_stream", "stream"),
        *("empty", "empty().copy_", "rows.record_stream", "Event", "Event().record"),
    ]
    assert cuda.empty.call_args.kwargs["pin_memory"]
    cuda.empty.return_value.copy_.assert_called_once_with(rows, non_blocking=True)
    copies = wait()
    cuda.Event.return_value.synchronize.assert_called_once()
    assert copies["flags"] is flags
    assert copies["rows"] is cuda.empty.return_value.copy_.return_value
