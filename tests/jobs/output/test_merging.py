"""Neither commits nor nights pile up files."""

import random
import signal

import pytest

from mmbatch.jobs.output import merging, writer
from mmbatch.jobs.output.folder import DiskOutput
from mmbatch.jobs.output.merging import files_to_merge
from tests.support.mirror import Mirror, Reader, after_each_change, parts_of, rows_of

ROWS = [{"id": n, "prompt": f"p{n}"} for n in range(40)]


@pytest.fixture(autouse=True)
def few_files(small_parts, monkeypatch):
    monkeypatch.setattr(writer, "PART_ROWS", 20)
    monkeypatch.setattr(merging, "FEW_SMALL_FILES", 2)
    monkeypatch.setattr(merging, "MOST_SMALL_FILES", 4)


@pytest.fixture
def scattered(tmp_path, monkeypatch):
    """A part for each of twelve rows, as the first release could leave them. Four have failed."""
    mirror = Mirror(ROWS[:12], failing={"p1", "p4", "p7", "p9"}, answers_a_commit=1)
    with monkeypatch.context() as patch:
        patch.setattr(merging, "SMALL_FILL", 0)
        mirror.run(tmp_path)
    assert len(parts_of(tmp_path)) == 12
    return mirror


def test_nights_extend_small_parts_and_no_reader_misses_a_row(tmp_path, monkeypatch):
    failing = frozenset(f"p{n}" for n in range(0, 40, 8))
    Mirror(ROWS[:4], failing=failing).run(tmp_path)
    reader = Reader(tmp_path)
    with after_each_change(monkeypatch, DiskOutput, reader.look):
        for count in range(8, 41, 4):
            Mirror(ROWS[:count], failing=failing, answers_a_commit=2).run(tmp_path)
    reader.assert_whole(range(4))
    Mirror(ROWS, failing=failing).assert_mirrored(tmp_path)
    assert len(parts_of(tmp_path)) <= 7
    assert Mirror(ROWS).run(tmp_path) == 5
    Mirror(ROWS).assert_mirrored(tmp_path)


def test_an_extended_part_still_lends_its_answers(tmp_path):
    def stop_with_gaps(slots):
        if len(parts_of(tmp_path)) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Mirror(ROWS[:7], answers_a_commit=2).run(tmp_path, on_commit=stop_with_gaps)
    later = [*ROWS[:7], *[row | {"id": row["id"] + 50} for row in ROWS[:7]]]
    assert Mirror(later).run(tmp_path) == 3
    Mirror(later).assert_mirrored(tmp_path)


def test_many_small_parts_are_merged_once(tmp_path, scattered):
    assert scattered.run(tmp_path) == 4
    scattered.assert_mirrored(tmp_path)
    parts = parts_of(tmp_path)
    assert sorted(map(len, parts.values())) == [1, 1, 1, 1, 8]
    scattered.run(tmp_path)
    assert parts_of(tmp_path) == parts
    assert not list(tmp_path.rglob("*.aside"))


def test_a_reader_of_a_merge_gets_no_row_twice(tmp_path, scattered, monkeypatch):
    reader = Reader(tmp_path)
    reader.look()
    with after_each_change(monkeypatch, DiskOutput, reader.look):
        scattered.run(tmp_path)
    reader.assert_whole([1, 4, 7, 9])


def test_a_signal_waits_for_the_end_of_a_merge(tmp_path, scattered, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        if len(parts_of(tmp_path)) == 10:
            signal.raise_signal(signal.SIGINT)

    with after_each_change(monkeypatch, DiskOutput, interrupt), pytest.raises(KeyboardInterrupt):
        scattered.run(tmp_path)
    scattered.assert_mirrored(tmp_path)


def test_answers_set_aside_do_not_pile_up(tmp_path):
    for start in range(0, 24, 2):
        Mirror(ROWS[start : start + 2]).run(tmp_path)
    assert len(list(tmp_path.rglob("*.aside"))) <= 5  # four small ones, and a large one
    assert Mirror(ROWS[:24]).run(tmp_path) == 0
    assert len(rows_of(tmp_path)) == 24


def test_a_row_is_merged_only_a_few_times():
    rng = random.Random(0)
    fills, added, rewritten = {}, 0, 0
    for night in range(5000):
        fills[f"new {night}"] = rng.choice([1, 10, 100]) / 25_000
        added += fills[f"new {night}"]
        while names := files_to_merge(fills):
            merged = sum(fills.pop(name) for name in names)
            fills[f"merged {night} {len(fills)}"] = merged
            rewritten += merged
            assert merged <= 1
    assert len(fills) < 2 * added + 16
    assert rewritten < 16 * added
