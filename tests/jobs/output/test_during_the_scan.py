"""Answers are committed before the input has been read, and old ones are read only if needed."""

from contextlib import suppress

import pyarrow as pa
import pytest

from mmbatch.jobs.output.parts import StoredPart
from mmbatch.jobs.output.writer import Output
from tests.support.mirror import Mirror, parts_of, rows_of

pytestmark = pytest.mark.usefixtures("small_parts")
ROWS = [{"id": n, "prompt": f"p{n}"} for n in range(28)]


@pytest.fixture
def stop_before_the_end_of_scan(monkeypatch):
    def interrupt(self, input_rows):
        raise KeyboardInterrupt

    def run(mirror, location):
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Output, "end_scan", interrupt)
            mirror.run(location)

    return run


def ids(location):
    return sorted(row["id"] for row in rows_of(location))


@pytest.mark.parametrize("earlier", [0, 10])
def test_appended_rows_enter_the_table_at_once(tmp_path, stop_before_the_end_of_scan, earlier):
    if earlier:
        Mirror(ROWS[:earlier]).run(tmp_path)
    stop_before_the_end_of_scan(Mirror(ROWS, answers_a_commit=7), tmp_path)
    assert ids(tmp_path) == list(range(28))
    assert not list(tmp_path.rglob("*.aside"))


def test_answers_wait_aside_while_an_old_part_may_hold_their_rows(
    tmp_path, stop_before_the_end_of_scan
):
    Mirror(ROWS[7:]).run(tmp_path)
    before = rows_of(tmp_path)
    stop_before_the_end_of_scan(Mirror(ROWS, answers_a_commit=7), tmp_path)
    assert rows_of(tmp_path) == before
    assert Mirror(ROWS).run(tmp_path) == 0
    Mirror(ROWS).assert_mirrored(tmp_path)
    assert not list(tmp_path.rglob("*.aside"))


def test_a_night_with_new_rows_reads_no_old_answer(tmp_path, monkeypatch):
    Mirror(ROWS[:20], answers_a_commit=6).run(tmp_path)
    columns, read = StoredPart.columns, set()

    def noting(self, names):
        read.update(names)
        return columns(self, names)

    monkeypatch.setattr(StoredPart, "columns", noting)
    assert Mirror(ROWS).run(tmp_path) == 8
    assert read == {"row_index", "request_hash", "finish_reason"}


def test_early_parts_get_the_ordered_categories_of_later_rows(tmp_path):
    def batches(table):
        for batch, words in zip(table, (["low"], ["low", "high"]), strict=True):
            codes = pa.array([len(words) - 1] * len(batch), pa.int32())
            column = pa.DictionaryArray.from_arrays(codes, words, ordered=True)
            yield batch.append_column("level", column)

    class WithLevels(Mirror):
        def kept_batches(self):
            return list(batches(super().kept_batches()))

    mirror = WithLevels(ROWS[:14])
    mirror.run(tmp_path)
    mirror.assert_mirrored(tmp_path)
    parts = parts_of(tmp_path)
    for part in parts.values():
        assert part["level"].chunk(0).dictionary.to_pylist() == ["low", "high"]
    assert mirror.run(tmp_path) == 0
    assert parts_of(tmp_path) == parts
