"""Routines that are quicker than the driver's thread wait for it."""

import time
from contextlib import closing

import pytest

from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.run.feeding import dispatch
from mmbatch.pipeline.protocol import Generated


@pytest.fixture
def flood(monkeypatch):
    """A dispatcher, its stream of 100 events with three answers each, and those emitted so far."""
    monkeypatch.setattr(dispatch, "MOST_WAITING_ANSWERS", 10)
    emitted = []

    def routine(emit):
        for number in range(100):
            emitted.append(number)
            emit(Generated(dict.fromkeys([(number, 0), (number, 1), (number, 2)])))

    once = [{"flood": routine}]
    with closing(dispatch.Dispatcher(InlineCluster(), timeout=30)) as dispatcher:
        events = dispatcher.stream(lambda: once.pop() if once else None)
        yield dispatcher, filter(None, events), emitted


def test_answers_do_not_pile_up(flood):
    _, events, emitted = flood
    taken = []
    for event in events:
        if not taken:
            time.sleep(0.2)  # as a slow commit does
        taken.append(min(event.answers)[0])
        assert len(emitted) - len(taken) <= 4
    assert taken == list(range(100))


def test_a_waiting_routine_loses_no_answer_and_ends_with_the_run(flood):
    dispatcher, events, emitted = flood
    next(events)
    time.sleep(0.2)
    dispatcher.close()
    assert len(list(dispatcher.left_over())) == len(emitted) - 1 <= 4
