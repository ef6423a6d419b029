"""When a file's size and times stand in for its content."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mmbatch.jobs.scan import stamps
from mmbatch.jobs.scan.digests import source_key
from mmbatch.jobs.scan.stamps import SECOND_NS, Stamper, same_file, stamp_now
from mmbatch.pipeline.keys import digest_of
from tests.support.nights import look, night, open_reader

MILLISECOND_NS = SECOND_NS // 1000
NOON_NS = 1_700_000_000 * SECOND_NS


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"first")
    return path


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_ns=NOON_NS + 500 * MILLISECOND_NS)

    def sleep(seconds):
        clock.now_ns += round(seconds * SECOND_NS)

    monkeypatch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda: clock.now_ns, sleep=sleep))
    return clock


def written_at(time_ns):
    return SimpleNamespace(st_size=5, st_mtime_ns=time_ns, st_ctime_ns=time_ns, st_ino=1)


def overwrite(file):
    file.write_bytes(b"other")


def rename_over(file):
    file.with_name("b").write_bytes(b"other")
    file.with_name("b").replace(file)


def link_elsewhere(file):
    file.with_name("b").write_bytes(b"other")
    file.unlink()
    file.symlink_to("b")


def test_an_unchanged_file_is_not_read(file):
    first = night([file, file])
    idle = night([file], first)
    assert first.results == [digest_of(b"first")] * 2
    assert (first.bytes_read, idle.bytes_read, idle.seen) == (5, 0, first.seen)


@pytest.mark.parametrize("replace", [overwrite, rename_over, link_elsewhere])
def test_a_replaced_file_with_its_old_size_and_time_counts_as_changed(file, replace):
    status = file.stat()
    first = night([file])
    replace(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert night([file], first).results == [digest_of(b"other")]


def test_a_file_that_is_replaced_as_fast_as_it_is_read(file):
    last = None
    for number in range(30):
        content = b"%05d" % number
        file.write_bytes(content)
        last = night([file], last)
        assert last.results == [digest_of(content)]


def test_a_file_is_stamped_only_after_its_grain_has_passed(clock):
    began_ns = clock.now_ns
    stamper = Stamper()
    for age in (0, 1, 2):
        assert stamper.settled_stamp(written_at(began_ns - age * MILLISECOND_NS))
        assert clock.now_ns == began_ns + 20 * MILLISECOND_NS
    assert stamper.settled_stamp(written_at(clock.now_ns)) is None  # one pause a second


def test_whole_seconds_and_times_ahead_get_no_stamp_and_no_pause(clock):
    began_ns = clock.now_ns
    for time_ns in (NOON_NS, NOON_NS - SECOND_NS, began_ns + SECOND_NS):
        assert Stamper().settled_stamp(written_at(time_ns)) is None
    assert Stamper().settled_stamp(written_at(NOON_NS - 2 * SECOND_NS))
    assert clock.now_ns == began_ns


def test_a_known_file_without_a_stamp_is_read(file):
    first = night([file])
    first.seen = {key: seen._replace(stamp=None) for key, seen in first.seen.items()}
    assert night([file], first).bytes_read == 5
    file.unlink()
    assert "No such file" in night([file], first).results[0]


def test_what_is_trusted_is_not_looked_at(file):
    first = night([file])
    file.unlink()
    with open_reader() as reader:
        assert look(reader, [file], first, trusted={source_key(file)}).results == first.results
    assert "No such file" in night([file], first).results[0]


def test_splits_that_share_a_file_read_it_once(file):
    with open_reader() as reader, ThreadPoolExecutor(4) as pool:
        looks = list(pool.map(lambda _: look(reader, [file]), range(8)))
    assert [split.results for split in looks] == [[digest_of(b"first")]] * 8
    assert sum(split.bytes_read for split in looks) == 5


def test_what_is_no_file_with_content_fails_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    pipe, folder, empty = night([tmp_path / "pipe", tmp_path, tmp_path / "empty"]).results
    assert "is not a file" in pipe
    assert "is not a file" in folder
    assert empty == "the file is empty"


def test_hosts_compare_files_by_size_and_time_of_modification(file):
    copy = file.with_name("copy")
    copy.write_bytes(b"first")
    os.utime(file, ns=(0, NOON_NS))
    assert not same_file(stamp_now(str(file)), stamp_now(str(copy)))
    os.utime(copy, ns=(0, NOON_NS))
    assert same_file(stamp_now(str(file)), stamp_now(str(copy)))
    assert not same_file(None, None)
