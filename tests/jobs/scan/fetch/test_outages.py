"""Hosts that are down, busy or slow."""

import itertools
import socket
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from mmbatch.jobs.scan.digests import source_key
from mmbatch.jobs.scan.fetch import downloads, hosts, scheduler
from mmbatch.pipeline.keys import digest_of
from tests.support.nights import look, night, open_reader
from tests.support.web import Site, serving

pytestmark = pytest.mark.usefixtures("short_pauses")


def digests_of(urls):
    return [digest_of(url.rpartition("/")[2].encode()) for url in urls]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("fault", ["silent", "broken", 408, 429, 500, 501, 502, 503, 504, 522])
def test_a_passing_fault_keeps_what_is_known(site, fault):
    known, new = site.put_many(2)
    first = night([known])
    site.fault = fault
    down = night([known, new], first, retries=1, timeout_seconds=0.1 if fault == "silent" else 15)
    assert (down.seen, down.unchecked) == (first.seen, 1)
    assert "127.0.0.1" in down.results[1]
    site.fault = None
    back = night([known], down)
    assert (back.results, back.unchecked, back.bytes_read) == (first.results, 0, 0)


def test_a_refused_connection_keeps_what_is_known():
    with serving(server=Site()) as site:
        urls = site.put_many(1)
        first = night(urls)
    down = night(urls, first)
    assert (down.results, down.unchecked) == (first.results, 1)


def test_a_failed_handshake_keeps_what_is_known(site):
    (url,) = site.put_many(1)
    first = night([url])
    secure = url.replace("http", "https")
    first.seen = {source_key(secure): first.seen[source_key(url)]}
    assert "no secure connection" in night([secure]).results[0]
    down = night([secure], first)
    assert (down.results, down.unchecked) == (first.results, 1)


def test_a_name_that_is_not_found_keeps_what_is_known(site, monkeypatch):
    def not_found(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    known, new = site.put_many(2)
    first = night([known])
    monkeypatch.setattr(socket, "getaddrinfo", not_found)
    down = night([known, new], first)
    assert (down.seen, down.unchecked) == (first.seen, 1)
    assert "can't be found" in down.results[1]


@pytest.mark.parametrize("status", [401, 403, 404, 410])
def test_a_lasting_fault_fails_a_known_url(site, status):
    urls = site.put_many(1)
    first = night(urls)
    site.fault = status
    gone = night(urls, first)
    assert gone.results == [f"127.0.0.1 answered with HTTP status {status}"]
    assert (gone.seen, gone.unchecked, len(site.requests)) == ({}, 0, 2)


def test_a_lowered_limit_holds_for_what_is_known(site):
    urls = [site.put("a", b"first", ETag='"a"')]
    first = night(urls)
    for site.fault in (None, 503):
        second = night(urls, first, bytes=4, retries=0)
        assert (second.results, second.unchecked) == (["the download is over fetch.bytes (4)"], 0)


@pytest.mark.parametrize(("fault", "most"), [("silent", 20), ("broken", 60), (429, 60), (503, 400)])
def test_a_dead_host_costs_a_few_tries(site, fault, most):
    urls = site.put_many(1000)
    first = night(urls[:100])
    site.fault = fault
    site.requests.clear()
    down = night(urls, first, connections=8, timeout_seconds=0.1 if fault == "silent" else 15)
    assert (down.results[:100], down.unchecked) == (first.results, 100)
    assert "taken for dead" in down.results[-1]
    assert len(site.requests) <= most


def test_a_dead_host_gets_one_request_for_each_later_split(site, monkeypatch):
    monkeypatch.setattr(hosts, "PROBE_WAIT_SECONDS", 30)
    monkeypatch.setattr(downloads, "UNREACHABLE_SECONDS", 0)
    urls = site.put_many(100)
    site.fault = "broken"
    with open_reader() as reader:
        assert not look(reader, urls).seen
        site.requests.clear()
        assert not look(reader, urls).seen
        assert len(site.requests) == 1
        site.fault = None
        assert look(reader, urls).results == digests_of(urls)


def test_no_row_waits_for_a_probe_that_hangs(site, monkeypatch):
    monkeypatch.setattr(hosts, "PROBE_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(downloads, "UNREACHABLE_SECONDS", 0)
    urls = site.put_many(100)
    has_hung = threading.Event()
    is_back = threading.Event()

    def hang():
        has_hung.set()
        is_back.wait(60)

    site.fault = "broken"
    with open_reader(timeout_seconds=60, retries=0) as reader:
        look(reader, urls)
        site.fault = hang
        while not has_hung.is_set():
            assert not look(reader, urls).seen
        assert not look(reader, urls).seen
        is_back.set()
        wait_until(lambda: len(look(reader, urls).seen) == 100)


def test_a_silent_host_does_not_hold_up_a_live_one(site, other_site):
    silent = site.put_many(200)
    live = other_site.put_many(200)
    site.fault = "silent"
    with open_reader(connections=8, timeout_seconds=600) as reader:
        reader.for_split().prefetch(silent + live)
        assert look(reader, live).results == digests_of(live)
    assert len(site.requests) <= 6


def test_a_paused_host_does_not_hold_up_a_live_one(site, other_site):
    site.fault = 429
    site.retry_after = 500
    live = other_site.put_many(20)
    with open_reader(connections=1) as reader:
        reader.for_split().prefetch(site.put_many(20))
        assert look(reader, live).results == digests_of(live)
    assert len(site.requests) == 1


@pytest.mark.parametrize(("fault", "count"), [("broken", 7), ("broken", 100), (500, 100)])
def test_bad_neighbours_do_not_cost_a_live_host_its_rows(site, fault, count):
    urls = site.put_many(150)
    site.faults = {f"/{number}": fault for number in range(count)}
    with open_reader(connections=4) as reader:
        assert not look(reader, urls[:count]).seen
        assert look(reader, urls[count:]).results == digests_of(urls[count:])


def test_a_429_pauses_the_whole_host(site):
    urls = site.put_many(10)
    turns = itertools.count()
    site.fault = lambda: None if next(turns) else 429
    site.retry_after = 1
    assert night(urls, host_connections=1).results == digests_of(urls)
    refused, following = [moment for _, moment, _ in site.requests[:2]]
    assert following - refused >= 1


def test_a_host_that_takes_few_requests_at_once_loses_no_row(site):
    urls = site.put_many(100)
    places = threading.Semaphore(3)

    def limited():
        if not places.acquire(blocking=False):
            return 429
        time.sleep(0.01)
        places.release()

    site.fault = limited
    assert night(urls).results == digests_of(urls)
    assert 100 < len(site.requests) < 200


@pytest.mark.parametrize(
    ("fetch", "processes", "at_once"),
    [
        ({"host_connections": 3}, 1, 3),
        ({"host_connections": 7}, 3, 2),
        ({"host_connections": 2}, 5, 1),
        ({"connections": 8}, 2, 4),
        ({"connections": 2, "host_connections": 100}, 2, 2),
    ],
)
def test_processes_share_the_limit_for_a_host(site, fetch, processes, at_once):
    urls = site.put_many(at_once * 4)
    meeting = threading.Barrier(at_once)

    def meet():
        meeting.wait(30)
        time.sleep(0.02)

    site.fault = meet
    with open_reader(**fetch) as reader:
        reader.share_hosts(processes)
        assert look(reader, urls).results == digests_of(urls)
    assert site.most_at_once == at_once


def test_the_limit_holds_for_the_host_that_redirects_lead_to(site, other_site):
    targets = other_site.put_many(12)
    urls = [site.put(number, b"", Location=url) for number, url in enumerate(targets)]
    other_site.fault = lambda: time.sleep(0.02)
    assert night(urls + targets, host_connections=2).results == digests_of(targets) * 2
    assert other_site.most_at_once <= 2


def test_splits_that_share_a_url_fetch_it_once(site):
    urls = site.put_many(20)
    site.faults = {"/0": 404, "/1": 501}
    with open_reader() as reader, ThreadPoolExecutor(4) as pool:
        looks = list(pool.map(lambda _: look(reader, urls), range(8)))
    assert [split.results[2:] for split in looks] == [digests_of(urls[2:])] * 8
    assert (len(site.requests), sum(split.bytes_read for split in looks)) == (20, 28)


def test_content_for_the_model_goes_ahead_of_the_scan(site):
    *scanned, wanted = site.put_many(100)
    site.fault = lambda: time.sleep(0.05)
    with open_reader(connections=1) as reader:
        reader.for_split().prefetch(scanned)
        assert reader.download([wanted]) == {wanted: b"99"}
    assert len(site.requests) < 50


def test_a_request_that_hangs_gives_up_its_place(site, monkeypatch):
    monkeypatch.setattr(scheduler, "OVERDUE_SECONDS", 0)
    urls = site.put_many(2)
    site.faults = {"/0": "silent"}
    results = night(urls, connections=1, timeout_seconds=600, total_seconds=0.5).results
    assert results == ["the download took over fetch.total_seconds (0.5)", digest_of(b"1")]


def test_closing_ends_every_wait(site):
    site.fault = "silent"
    with ThreadPoolExecutor(1) as pool:
        with open_reader(connections=1, timeout_seconds=600) as reader:
            waiting = pool.submit(look, reader, site.put_many(3))
            wait_until(lambda: site.requests)
        assert isinstance(waiting.exception(30), CancelledError)
