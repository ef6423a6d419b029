import pytest

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.layout import (
    Run,
    embedding_count,
    embedding_places,
    find_runs,
    validate_runs,
)


def test_runs_take_the_wrappers_that_touch_them():
    runs = find_runs([8, 7, 1, 1, 8, 7, 1, 1, 5, 8, 1, 8], embedding_id=1, wrapper_ids={7, 8})
    assert runs == (Run(0, 4, (0, 1)), Run(4, 4, (0, 1)), Run(9, 3, (0, 2)))
    assert embedding_places(runs).tolist() == [2, 3, 6, 7, 10]
    assert embedding_count(runs) == 5
    validate_runs(runs, 12)


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ([Run(0, 4), Run(3, 2)], "overlaps"),
        ([Run(5, 2), Run(0, 2)], "out of order"),
        ([Run(8, 3)], "out of range"),
        ([Run(-1, 3)], "out of range"),
        ([Run(2, 0)], "empty"),
        ([Run(0, 3, (3,))], "wrapper"),
        ([Run(0, 3, (1, 1))], "wrapper"),
    ],
)
def test_malformed_runs_are_refused(runs, cause):
    with pytest.raises(RowError, match=cause):
        validate_runs(runs, 10)
