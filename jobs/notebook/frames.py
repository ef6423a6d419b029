"""Adds the answers to a caller's table, in a new one of the same kind. Its own cells stay as is."""

import sys
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.parts import kept_names
from mmbatch.jobs.sources.in_memory import is_list_of_rows


def with_answers(frame: Any, rows: list[int], answers: pa.Table) -> Any:
    """`rows` says which of the frame's rows each answer belongs to."""
    if is_list_of_rows(frame):
        names = kept_names(list({name: 0 for row in frame for name in row}), answers.column_names)
        return [
            {names[name]: cell for name, cell in frame[row].items()} | answer
            for row, answer in zip(rows, answers.to_pylist(), strict=True)
        ]
    if isinstance(frame, pa.Table | pa.RecordBatch):
        table = pa.table(frame)
        if rows != list(range(len(table))):
            table = table.take(pa.array(rows, pa.int64()))
        table = table.rename_columns(_renamed(table.column_names, answers))
        for name in answers.column_names:
            table = table.append_column(name, answers[name])
        return table
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        result = frame.iloc[rows].rename(columns=_renamed(list(frame.columns), answers))
        added = answers.to_pandas(integer_object_nulls=True)
        for name in answers.column_names:
            result[name] = added[name].array  # by position, since an index may repeat
        return result
    polars = sys.modules.get("polars")
    if polars and isinstance(frame, polars.DataFrame):
        result = frame[rows].rename(_renamed(frame.columns, answers))
        return result.hstack(polars.from_arrow(answers))
    import datasets

    dataset = frame.select(rows).rename_columns(_renamed(frame.column_names, answers))
    return datasets.concatenate_datasets([dataset, datasets.Dataset(answers)], axis=1)


def _renamed(names: list[Any], answers: pa.Table) -> dict[str, str]:
    """The frame's columns that have an answer's name, as in an output."""
    new_names = kept_names(names, answers.column_names)
    return {name: new_name for name, new_name in new_names.items() if name != new_name}
