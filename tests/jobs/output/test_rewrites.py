"""Judged by the input's own ids, the output is a whole table at every moment of a rewrite."""

import datetime
import itertools
import random
import shutil
import signal
import sys
import uuid
from contextlib import suppress

import pyarrow as pa
import pytest

from mmbatch.jobs.output import writer
from mmbatch.jobs.output.folder import DiskOutput
from mmbatch.jobs.output.signals import signals_held
from tests.support.media import photo
from tests.support.mirror import Mirror, Reader, after_each_change, parts_of, rows_of

pytestmark = pytest.mark.usefixtures("small_parts")


def table(prompts, count=24):
    return [{"note": n % 2, "id": n, "prompt": f"p{n % prompts}"} for n in range(count)]


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def edited(rows, **makers):
    return [row | {name: make(row) for name, make in makers.items()} for row in rows]


def flipped(rows):
    return edited(rows, note=lambda row: 1 - row["note"])


ROWS, ALIKE = table(24), table(2)
NEW = {"note": 0, "id": 99, "prompt": "p0"}
HALF = frozenset(f"p{n}" for n in range(12))
CHANGES = {
    "inserted": (Mirror(ROWS), Mirror([NEW | {"prompt": "new"}, *ROWS])),
    "deleted": (Mirror(ROWS), Mirror(ROWS[1:])),
    "shuffled": (Mirror(ROWS), Mirror(shuffled(ROWS))),
    "limited": (Mirror(ROWS), Mirror(ROWS[:2])),
    "values edited": (Mirror(ROWS), Mirror(flipped(ROWS))),
    "one request, inserted": (Mirror(ALIKE), Mirror([NEW, *ALIKE])),
    "one request, edited": (Mirror(ALIKE), Mirror(shuffled([NEW, *flipped(ALIKE)[1:]]))),
    "prompts swapped": (Mirror(ROWS), Mirror(edited(ROWS, prompt=lambda r: f"p{23 - r['id']}"))),
    "tried again": (Mirror(ROWS, failing=HALF), Mirror([NEW, *ROWS], failing={"p3"})),
    "failed rows mended": (
        Mirror(ROWS, failing=HALF),
        Mirror([*edited(ROWS[:12], prompt=lambda row: f"m{row['id']}"), *ROWS[12:]][::-1]),
    ),
    "tasks": (Mirror(ALIKE, ("a", "b"), {"p1"}), Mirror(shuffled(ALIKE), ("a", "b"))),
    "task added": (Mirror(ROWS, ("a",)), Mirror([NEW, *ROWS], ("a", "b"))),
    "task removed": (Mirror(ALIKE, ("a", "b")), Mirror(ALIKE[1:], ("b",))),
    "column added": (Mirror(ALIKE), Mirror(edited(shuffled(ALIKE)[2:], more=str))),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def watch(monkeypatch):
    def run(mirror, output, id_of=None):
        reader = Reader(output, id_of)
        reader.look()
        with after_each_change(monkeypatch, DiskOutput, reader.look):
            mirror.run(output)
        return reader

    return run


def staying(before, after):
    return {row["id"] for row in before.rows} & {row["id"] for row in after.rows}


def requests(mirror, but=()):
    return set(itertools.product(mirror.tasks, {row["prompt"] for row in mirror.rows} - set(but)))


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_slow_reader_gets_each_row_once(out, watch, before, after):
    before.run(out)
    assert len(parts_of(out)) >= 4
    watch(after, out).assert_whole(staying(before, after))
    after.assert_mirrored(out)
    assert len(watch(after, out).views) == 1  # and now nothing changes


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_kill_at_any_moment_loses_no_answer(out, tmp_path, monkeypatch, before, after):
    before.run(out)
    left = []

    def copy():
        left.append(shutil.copytree(out, tmp_path / str(len(left))))

    with after_each_change(monkeypatch, DiskOutput, copy):
        after.run(out)
    known = requests(before, but=before.failing)
    for killed in random.Random(0).sample(left, min(len(left), 5)):
        went_back = shutil.copytree(killed, killed.with_suffix(".back"))
        assert before.run(went_back) <= len(requests(before) - known)
        assert after.run(killed) <= len(requests(after) - known)
        after.assert_mirrored(killed)
        assert not list(killed.rglob("*.partial"))


def test_the_run_after_a_kill_is_whole_too(out, monkeypatch, watch):
    before, after = CHANGES["one request, edited"]
    before.run(out)
    with after_each_change(monkeypatch, DiskOutput, sys.exit), pytest.raises(SystemExit):
        after.run(out)
    third = Mirror(after.rows[::-1])
    watch(third, out).assert_whole(staying(before, after))
    third.assert_mirrored(out)


@pytest.mark.parametrize("name", ["inserted", "tried again", "task added", "column added"])
def test_a_signal_leaves_one_whole_table(out, tmp_path, monkeypatch, name):
    before, after = CHANGES[name]
    before.run(out)
    for moment in range(0, 24, 2):
        stopped = shutil.copytree(out, tmp_path / str(moment))
        changes = itertools.count()

        def interrupt(changes=changes, moment=moment):
            if next(changes) == moment:
                signal.raise_signal(signal.SIGINT)

        with after_each_change(monkeypatch, DiskOutput, interrupt), suppress(KeyboardInterrupt):
            after.run(stopped)
        ids = [row["id"] for row in rows_of(stopped)]
        assert len(ids) == len(set(ids))
        assert staying(before, after) <= set(ids)
        assert len({tuple(part.column_names) for part in parts_of(stopped).values()}) == 1
        assert not list(stopped.rglob("*.partial"))


def test_only_the_first_signal_is_held(request):
    # A shell starts its background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    steps = []
    with pytest.raises(KeyboardInterrupt), signals_held():
        for step in ("first", "second"):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)
    assert steps == ["first"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


IDS = {
    "unnamed": lambda n: {"file": f"{n}.jpg"},
    "composite": lambda n: {"shop": n // 5, "shelf": n % 5},
    "in a struct": lambda n: {"meta": {"tags": ["a"], "number": n}},
    "bytes": lambda n: {"key": uuid.UUID(int=n).bytes},
    "uuid": lambda n: {"key": uuid.UUID(int=n)},
    "a time": lambda n: {"at": pa.scalar(datetime.datetime(2020, 1, 1 + n), pa.timestamp("s"))},
    "a column of ours": lambda n: {"error": n},
}


@pytest.mark.parametrize("make_id", IDS.values(), ids=IDS)
def test_the_id_is_found_among_edited_columns(out, watch, make_id):
    def rows(day):
        return [
            {"flag": (n + day) % 2, "stamp": day * 100 + n, **make_id(n), "prompt": "p"}
            for n in range(24)
        ]

    Mirror(rows(1)).run(out)
    reader = watch(Mirror(shuffled(rows(2))), out, id_of=lambda row: row["stamp"] % 100)
    reader.assert_whole(range(24))


def test_a_column_named_id_goes_before_other_unique_ones(out, watch):
    Mirror([{"rank": n, "id": n, "prompt": "p"} for n in range(24)]).run(out)
    after = Mirror([{"rank": n, "id": 23 - n, "prompt": "p"} for n in range(24)])
    watch(after, out).assert_whole(range(24))


def test_rows_without_kept_columns_stay_in_their_parts(out, watch):
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    Mirror(rows).run(out)
    reader = watch(Mirror(rows[::-1]), out, id_of=lambda row: row["response"])
    reader.assert_whole(row["prompt"] for row in rows)


def test_an_edited_row_never_shows_another_prompts_answer(out, monkeypatch):
    Mirror(ROWS).run(out)
    after = Mirror([ROWS[0] | {"note": 7, "prompt": "new"}, *ROWS[1:]], answers_in_scan=False)
    seen = []

    def look():
        view = [(row["note"], row["response"]) for row in rows_of(out) if row["id"] == 0]
        seen.append(view)

    with after_each_change(monkeypatch, DiskOutput, look):
        after.run(out)
    assert [view for view, _ in itertools.groupby(seen)] == [[(0, "p0")], [], [(7, "new")]]


def test_a_waiting_row_says_why_it_has_no_answer(out, monkeypatch):
    Mirror(ROWS, ("a",), failing={"p0"}).run(out)
    states = set()

    def look():
        for row in rows_of(out):
            if "b" in row and row["id"] < 2:
                states.add((row["a"] or row["a_error"], row["b"] or row["b_error"][:16]))

    with after_each_change(monkeypatch, DiskOutput, look):
        Mirror(ROWS, ("a", "b"), answers_in_scan=False).run(out)
    assert {("decode: p0 is broken", "not answered yet"), ("ap1", "not answered yet")} < states


def test_rows_that_two_runs_both_wrote_are_mended(out):
    Mirror(ROWS).run(out)
    for part in list(out.glob("*.parquet")):
        shutil.copy(part, out / f"part-{uuid.uuid4().hex}.parquet")
    assert Mirror(ROWS).run(out) == 0
    Mirror(ROWS).assert_mirrored(out)


def test_a_part_that_has_grown_is_split(out, monkeypatch):
    Mirror(ROWS, failing=HALF).run(out)
    monkeypatch.setattr(writer, "PART_BYTES", 10_000)
    after = Mirror(edited(ROWS, photo=lambda row: bytes(10_000)), failing={"p3"})
    assert after.run(out) == 12
    after.assert_mirrored(out)
    assert max(map(len, parts_of(out).values())) == 2


def test_a_real_run_keeps_a_missing_files_row_until_it_is_answered(jobs, out, monkeypatch):
    rows = [{"id": n, "image": str(jobs.folder / f"{n}.png"), "question": "Why?"} for n in range(9)]
    for number in range(6):
        (jobs.folder / f"{number}.png").write_bytes(photo(number % 2))
    assert jobs.run(rows, output=out).report["rows_failed"] == 3
    for number in (6, 7):
        (jobs.folder / f"{number}.png").write_bytes(photo(number))
    rows.insert(0, rows[0] | {"id": 99})
    reader = Reader(out)
    reader.look()
    with after_each_change(monkeypatch, DiskOutput, reader.look):
        result = jobs.run(rows, output=out, commit_seconds=0)
    reader.assert_whole(range(9))
    assert (len(result.traces), result.rows) == (2, jobs.run(rows).rows)
