"""A host's state, on a clock that the tests set."""

import math

import pytest

from mmbatch.jobs.scan.fetch.hosts import Host, host_of, pause_after
from mmbatch.jobs.scan.fetch.outcomes import UnreachableError
from mmbatch.jobs.spec.input_settings import FetchSettings

SILENCE = UnreachableError("silent")


def refusal(retry_after=None, status=429):
    return UnreachableError("busy", status=status, retry_after=retry_after)


def failing_host(error=SILENCE):
    host = Host(FetchSettings())
    for _ in range(8):
        assert not host.is_failing
        host.note_failure(error, is_first_try=True, began=0, now=15)
    assert host.limit == 1
    return host


def test_pauses_start_at_half_a_second_and_double():
    pauses = [pause_after(failures) for failures in (*range(1, 9), 10_000)]
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 32, 32]


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("HTTPS://me:pass@Photos.test:8443/a@b?c", "https://photos.test:8443"),
        ("http://photos.test?next=a::s3://b/c", "http://photos.test"),
        ("s3://bucket/a.png", "s3://bucket"),
        ("zip://a.png::s3://bucket/b.zip", "s3://bucket"),
        ("simplecache::https://photos.test/a.png", "https://photos.test"),
    ],
)
def test_the_host_of_a_url(url, host):
    assert host_of(url) == host


def test_a_silent_host_dies_and_comes_back():
    host = failing_host()
    for began in (16, 32, 49):
        assert not host.is_dead(began)
        host.note_failure(SILENCE, is_first_try=True, began=began, now=began + 15)
    assert [host.is_dead(now) for now in (64, 65)] == [True, False]
    host.note_probe(70)
    host.note_failure(SILENCE, is_first_try=False, began=70, now=85)
    assert [host.is_dead(now) for now in (85, 144, 146)] == [True, True, False]
    host.note_probe(200)
    assert [host.is_dead(now) for now in (201, 202, 214)] == [False, True, True]
    host.note_answer(214)
    assert (host.is_dead(214), host.needs_probe, host.limit) == (False, False, math.inf)


def test_a_dead_host_is_always_probed_again():
    host = failing_host()
    for began in (16, 17, 18):
        host.note_failure(SILENCE, is_first_try=True, began=began, now=began)
    host.note_probe(30)
    host.note_failure(refusal(), is_first_try=False, began=30, now=30)
    assert [host.is_dead(now) for now in (34, 36)] == [True, False]


def test_retries_and_failures_between_answers_are_the_urls_own():
    host = Host(FetchSettings())
    host.note_answer(10)
    for _ in range(100):
        host.note_failure(SILENCE, is_first_try=True, began=0, now=15)
        host.note_failure(SILENCE, is_first_try=False, began=16, now=31)
    assert not host.is_failing


def test_a_host_that_says_500_is_given_more_urls():
    host = Host(FetchSettings())
    for _ in range(64):
        assert not host.is_failing
        host.note_failure(refusal(status=500), is_first_try=True, began=0, now=0)
    assert host.is_failing


@pytest.mark.parametrize("status", [429, 503])
def test_refusals_halve_the_limit_once_and_answers_raise_it_again(status):
    host = Host(FetchSettings())
    host.active = 32
    for _ in range(5):
        host.note_failure(refusal(7, status), is_first_try=True, began=0, now=1)
    assert (host.limit, host.paused_until) == (16, 8)
    limits = []
    for now in (8, 9, 9.5, 10, 11, 12):
        host.note_answer(now)
        limits.append(host.limit)
    assert limits == [16, 20, 20, 25, 31, 38]


def test_urls_wait_for_a_host_no_longer_than_total_seconds():
    host = Host(FetchSettings())
    host.note_failure(refusal(400), is_first_try=True, began=0, now=0)
    assert not host.is_dead(0)
    host.note_failure(refusal(400), is_first_try=True, began=400, now=400)
    assert [host.is_dead(now) for now in (400, 799, 801)] == [True, True, False]


def test_a_host_that_keeps_asking_for_a_day_is_left_alone_for_it():
    host = failing_host(refusal(86_400))
    assert host.paused_until < 20
    for began in range(20, 25):
        host.note_failure(refusal(86_400), is_first_try=True, began=began, now=began)
    assert host.is_dead(86_000)
