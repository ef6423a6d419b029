"""Who may write at once, on a disk and in an object store."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import fsspec
import pytest

from mmbatch import JobError, RunError
from mmbatch.jobs.output import object_lock
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.spec.shard import WHOLE, Shard
from tests.support.shards import all_shards

FIRST = Shard(0, 2)
SECOND = Shard(1, 2)


@pytest.fixture
def in_memory(monkeypatch):
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 0.1)
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    fsspec.filesystem("memory").pipe_file(f"{url}/last", b"")
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["disk", "objects"])
def out(request, tmp_path, in_memory):
    return tmp_path if request.param == "disk" else in_memory


def kill(folder):
    """Its files stay, and its lock goes or falls silent."""
    if isinstance(folder._lock, object_lock.ObjectLock):
        folder._lock._released.set()
        folder._lock._heartbeat.join()
    else:
        folder._lock.release()


@pytest.mark.parametrize(
    ("running", "starting", "message"),
    [
        (FIRST, FIRST, "Another run of shard 0/2 is writing"),
        (FIRST, Shard(1, 3), "another number of shards"),
        (WHOLE, FIRST, "another number of shards"),
        (FIRST, WHOLE, "Another run is writing"),
    ],
)
def test_a_run_is_refused_until_the_other_has_ended(out, running, starting, message):
    with closing(open_output(out, running)) as folder:
        with pytest.raises(JobError, match=message):
            open_output(out, starting)
        folder.write_report("{}")
    open_output(out, starting).close()


def test_another_n_is_kept_out_by_the_last_sibling(out):
    first = open_output(out, FIRST)
    with closing(open_output(out, SECOND)):
        first.close()
        with pytest.raises(JobError, match="another number of shards"):
            open_output(out, Shard(0, 3))


def test_a_shard_clears_up_after_its_killed_run_and_not_after_a_live_sibling(out):
    killed = open_output(out, FIRST)
    killed.stage(lambda stream: None)
    with closing(open_output(out, SECOND)) as sibling:
        staged = sibling.stage(lambda stream: None)
        kill(killed)
        with closing(open_output(out, FIRST)) as again:
            assert again.hidden_files(".partial") == [staged]


@pytest.mark.parametrize(("settings", "kept"), [({"prompt": "b"}, []), ({"prompt": "a"}, ["id"])])
def test_other_settings_are_refused_only_while_the_sibling_lives(out, settings, kept):
    first = open_output(out, FIRST)
    first.announce({"prompt": "a"}, [], overwrite=False)
    with closing(open_output(out, SECOND)) as second:
        second.announce({"prompt": "a"}, [], overwrite=False)
    with closing(open_output(out, SECOND)) as second:
        with pytest.raises(JobError, match=r"Shard 0/2 is writing to .* with other settings"):
            second.announce(settings, kept, overwrite=True)
        kill(first)
        second.announce(settings, kept, overwrite=False)


def test_one_shard_has_a_turn_at_a_time(out, monkeypatch):
    monkeypatch.setattr(object_lock, "BEAT_SECONDS", 60)
    inside = []
    start = threading.Barrier(3)

    def take_turns(shard):
        with closing(open_output(out, shard)) as folder:
            start.wait()
            for _ in range(2):
                with folder.turn("a"):
                    inside.append(shard)
                    time.sleep(0.01)
                    assert inside == [shard]
                    inside.clear()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_turns, all_shards(3)))


def test_a_silent_shard_loses_its_turn_and_writes_no_more(in_memory):
    silent = open_output(in_memory, FIRST)
    with closing(open_output(in_memory, SECOND)) as sibling, silent.turn("a"):
        kill(silent)
        with sibling.turn("a"), pytest.raises(RunError, match="lost its lock"):
            silent.add_part(lambda stream: None)


@pytest.mark.parametrize("later", [WHOLE, Shard(0, 3)])
def test_a_silent_shard_writes_no_more_after_another_n_has_run(in_memory, later):
    silent = open_output(in_memory, FIRST)
    kill(silent)
    open_output(in_memory, later).close()
    with pytest.raises(RunError, match="lost its lock"):
        silent.add_part(lambda stream: None)
