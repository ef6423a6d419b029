"""When a URL's ETag or Last-Modified stands in for its content."""

import os
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from mmbatch.pipeline.keys import digest_of
from tests.support.nights import night
from tests.support.web import Server, serving

LONG_AGO = 1_700_000_000
MD5 = '"0123456789abcdef0123456789abcdef"'


def date(seconds):
    return formatdate(seconds, usegmt=True)


@pytest.fixture
def sent_at(monkeypatch):
    """Sets the site's clock, which its Date header shows."""

    def set_clock(seconds):
        shown = date(seconds)
        monkeypatch.setattr("tests.support.web.SiteHandler.date_time_string", lambda self: shown)

    return set_clock


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"ETag": '"a"'}, {"ETag": '"b"'}),
        ({"ETag": 'W/"a"'}, {"ETag": 'W/"b"'}),
        ({"ETag": "not quoted"}, {}),
        ({"Last_Modified": date(LONG_AGO)}, {"Last_Modified": date(LONG_AGO + 1)}),
        (
            {"ETag": '"a"', "Last_Modified": date(LONG_AGO)},
            {"ETag": '"b"', "Last_Modified": date(LONG_AGO)},
        ),
    ],
)
def test_content_is_read_only_when_its_validator_changes(site, old, new):
    urls = [site.put("a", b"first", **old)]
    first = night(urls)
    idle = night(urls, first)
    assert (first.bytes_read, idle.bytes_read, site.bodies_sent) == (5, 0, 1)
    assert (idle.seen, idle.unchecked) == (first.seen, 0)
    site.put("a", b"other", **new)
    assert night(urls, idle).results == [digest_of(b"other")]


@pytest.mark.parametrize(
    "headers",
    [{}, {"Last_Modified": "yesterday"}, {"Last_Modified": date(2**33)}, {"ETag": "a" * 300}],
)
def test_without_a_usable_validator_content_is_read_again(site, headers):
    urls = [site.put("a", b"first", **headers)]
    first = night(urls)
    site.put("a", b"other", **headers)
    assert night(urls, first).results == [digest_of(b"other")]


@pytest.mark.parametrize("age", [0, 1])
@pytest.mark.parametrize("etag", [None, 'W/"a"', f'"{LONG_AGO:x}-5"', f'"5-{LONG_AGO}"'])
def test_a_replacement_within_the_second_counts_as_changed(site, sent_at, etag, age):
    headers = {"ETag": etag, "Last_Modified": date(LONG_AGO)}
    sent_at(LONG_AGO + age)
    urls = [site.put("a", b"first", **headers)]
    first = night(urls)
    site.put("a", b"other", **headers)
    sent_at(LONG_AGO + 2)
    second = night(urls, first)
    assert second.results == [digest_of(b"other")]
    assert night(urls, second).bytes_read == 0


def test_a_strong_etag_is_trusted_at_once(site, sent_at):
    sent_at(LONG_AGO)
    urls = [site.put("a", b"first", ETag='"v1"', Last_Modified=date(LONG_AGO))]
    assert night(urls, night(urls)).bytes_read == 0


@pytest.mark.parametrize(("content", "seconds"), [(b"other", LONG_AGO - 9), (b"longer", LONG_AGO)])
def test_a_file_whose_date_is_put_back_counts_as_changed(tmp_path, content, seconds):
    """Python's own server says 304 to both, with no date."""
    file = tmp_path / "a"
    file.write_bytes(b"first")
    os.utime(file, (LONG_AGO, LONG_AGO))
    with serving(server=Server(partial(SimpleHTTPRequestHandler, directory=tmp_path))) as server:
        urls = [f"http://127.0.0.1:{server.server_port}/a"]
        idle = night(urls, night(urls))
        assert idle.bytes_read == 0
        file.write_bytes(content)
        os.utime(file, (seconds, seconds))
        assert night(urls, idle).results == [digest_of(content)]


def test_a_304_for_another_version_is_not_believed(site):
    urls = [site.put("a", b"first", ETag='"a"')]
    first = night(urls)
    # A name in other letters escapes the site's comparison, so the reply has both ETags.
    site.put("a", b"other", etag='"b"', ETag='"a"')
    assert night(urls, first).results == [digest_of(b"other")]


@pytest.mark.parametrize(
    ("etag", "content", "bytes_read"),
    [('"a"', b"first", 0), ('"a"', b"longer", 6), ('W/"a"', b"other", 5)],
)
def test_a_server_that_ignores_conditions(site, etag, content, bytes_read):
    site.takes_conditions = False
    urls = [site.put("a", b"first", ETag=etag)]
    first = night(urls)
    site.put("a", content, ETag=etag)
    second = night(urls, first)
    assert (second.results, second.bytes_read) == ([digest_of(content)], bytes_read)


def test_a_validator_holds_only_for_the_url_that_sent_it(site):
    urls = [site.put("latest", b"", Location=site.put("a", b"first", ETag='"v1"'))]
    idle = night(urls, night(urls))
    assert idle.bytes_read == 0
    site.put("latest", b"", Location=site.put("b", b"other", ETag='"v1"'))
    assert night(urls, idle).results == [digest_of(b"other")]


def test_a_checksum_holds_behind_signed_redirects(site):
    target = site.put("a", b"first", ETag=MD5)
    urls = [site.put("signing", b"", Location=f"{target}?signature=1")]
    first = night(urls)
    site.put("signing", b"", Location=f"{target}?signature=2")
    assert night(urls, first).bytes_read == 0


def test_connections_are_kept_for_content_and_for_checks(site):
    urls = site.put_many(20)
    idle = night(urls, night(urls, connections=2), connections=2)
    assert (idle.bytes_read, len(site.requests)) == (0, 40)
    assert site.connections <= 4


def test_what_is_remembered_holds_no_secret(site):
    url = site.put("a", b"first", ETag='"a"').replace("//", "//me:HUNTER@") + "?token=HUNTER"
    seen = night([url]).seen
    assert len(seen) == 1
    assert "HUNTER" not in repr(seen)
