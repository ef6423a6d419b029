"""URLs that fsspec opens. S3's client talks to a site on loopback."""

import os
import zipfile
from datetime import UTC, datetime

import fsspec
import pytest
import s3fs

from mmbatch.jobs.scan.fetch import object_stores
from mmbatch.pipeline.keys import digest_of
from tests.support.nights import night

URLS = ["s3://bucket/a"]


@pytest.fixture
def bucket(site, monkeypatch):
    options = {
        "endpoint_url": f"http://127.0.0.1:{site.server_port}",
        "key": "test",
        "secret": "test",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "read_timeout": 1},
    }
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    site.put("bucket/a", b"first", ETag='"a"')
    return site


def test_an_object_is_read_only_when_its_etag_changes(bucket):
    first = night(URLS)
    idle = night(URLS, first)
    assert first.results == idle.results == [digest_of(b"first")]
    assert (idle.bytes_read, bucket.bodies_sent, len(bucket.requests)) == (0, 1, 3)
    bucket.put("bucket/a", b"other", ETag='"b"')
    assert night(URLS, idle).results == [digest_of(b"other")]


@pytest.mark.parametrize("fault", ["silent", "broken", 429, 500, 503])
def test_a_store_that_is_down_keeps_what_is_known(bucket, fault):
    first = night(URLS)
    bucket.fault = fault
    down = night(URLS, first, retries=0)
    assert (down.results, down.unchecked) == (first.results, 1)


@pytest.mark.parametrize(("status", "cause"), [(404, "FileNotFound"), (403, "Permission")])
def test_an_object_that_is_gone_or_forbidden_fails(bucket, status, cause):
    first = night(URLS)
    bucket.fault = status
    assert night(URLS, first).results == [f"the s3 URL can't be read ({cause}Error)"]


def test_times_are_trusted_only_once_they_have_settled():
    memory = fsspec.filesystem("memory")
    urls = ["memory://settling/a"]
    memory.pipe("/settling/a", b"first")
    fresh = night(urls, night(urls))
    assert fresh.bytes_read == 5
    stored = memory.store["/settling/a"]
    stored.created = stored.modified = datetime(2020, 1, 1, tzinfo=UTC)
    idle = night(urls, night(urls, fresh))
    assert idle.bytes_read == 0
    memory.pipe("/settling/a", b"other")
    assert night(urls, idle).results == [digest_of(b"other")]


def test_a_local_url_whose_time_is_put_back_counts_as_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(object_stores, "SETTLED_SECONDS", 0)
    file = tmp_path / "a"
    last = None
    for content in (b"first", b"other"):
        file.write_bytes(content)
        os.utime(file, (1, 1))
        night([file])  # waits for the grain of its times
        last = night([f"local://{file}"], last)
        assert last.results == [digest_of(content)]


def test_a_member_of_an_archive_goes_by_its_checksum(tmp_path):
    urls = [f"zip://a::{tmp_path}/all.zip"]
    last = None
    for content, bytes_read in [(b"first", 5), (b"first", 0), (b"other", 5)]:
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("a"), content)
        last = night(urls, last)
        assert (last.results, last.bytes_read) == ([digest_of(content)], bytes_read)


def test_the_times_of_an_archives_members_are_not_trusted():
    details = {"size": 5, "mtime": 1}
    assert object_stores.stamp_of(details, is_chained=False)
    assert object_stores.stamp_of(details, is_chained=True) is None
