"""Downloads that wait on disk for their decoding."""

import errno
import io
import shutil
from pathlib import Path

import pytest

from mmbatch.jobs.scan.spool import BLOCK_BYTES, Spool
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import digest_of
from tests.support.nights import look, open_reader


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path / "spool", 3 * BLOCK_BYTES)


def test_the_spool_stays_within_its_allowance_and_the_rest_is_fetched_again(site, spool):
    urls = site.put_many(5)
    with open_reader() as reader:
        digests = reader.for_split(spool=spool)
        digests.prefetch(urls)
        contents = [digests.hash(url)[1]() for url in urls]
    assert contents == [b"0", b"1", b"2", b"3", b"4"]
    assert (site.bodies_sent, digests.bytes_read) == (7, 7)
    assert (len(list(spool.folder.iterdir())), spool.size) == (3, spool.allowance)


def test_only_whole_and_distinct_contents_take_room(site, spool):
    urls = [site.put(name, b"same") for name in "ab"]
    urls.append(site.put("large", bytes(4 * BLOCK_BYTES)))
    urls.append(site.put("cut", b"half", Content_Length=8, Connection="close"))
    with open_reader(connections=1, retries=0) as reader:
        *digests, error = look(reader, urls, spool=spool).results
    assert digests[2] == digest_of(bytes(4 * BLOCK_BYTES))
    assert "cut short" in error
    assert list(spool.folder.iterdir()) == [spool.file(digest_of(b"same"))]
    assert spool.size == BLOCK_BYTES


@pytest.mark.parametrize("size", [5, 3 * BLOCK_BYTES])  # within the stream's buffer, and past it
def test_a_full_disk_fails_no_row(site, spool, monkeypatch, size):
    class FullDisk(io.FileIO):
        def write(self, piece):
            raise OSError(errno.ENOSPC, "No space left on device")

    urls = [site.put("a", bytes(size))]
    with open_reader() as reader:
        reader.downloads()
        monkeypatch.setattr(Path, "open", lambda *file: io.BufferedWriter(FullDisk(*file), 4096))
        assert look(reader, urls, spool=spool).results == [digest_of(bytes(size))]
    assert (list(spool.folder.iterdir()), spool.size, len(site.requests)) == ([], 0, 1)


def test_each_split_gets_what_another_has_downloaded(site, spool, tmp_path):
    urls = site.put_many(3)
    smaller = Spool(tmp_path / "smaller", 2 * BLOCK_BYTES)
    late = Spool(tmp_path / "late", BLOCK_BYTES)
    with open_reader() as reader:
        digests = look(reader, urls, spool=spool).results
        look(reader, urls, spool=smaller)
        shutil.rmtree(spool.folder)
        assert look(reader, urls, spool=late).results == digests
    assert sorted(file.read_bytes() for file in smaller.folder.iterdir()) == [b"0", b"1"]
    assert (smaller.size, late.size, site.bodies_sent) == (smaller.allowance, 0, 3)


def test_content_that_changed_since_its_hashing_is_refused(site):
    url = site.put("a", b"first")
    with open_reader() as reader:
        _, content = reader.for_split().hash(url)
        site.put("a", b"other")
        with pytest.raises(RowError, match="changed"):
            content()
