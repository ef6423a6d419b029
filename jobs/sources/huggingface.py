"""Reads Hugging Face datasets: objects, folders from `save_to_disk`, and names on the hub."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile, list_input
from mmbatch.jobs.sources.rows import BATCH_ROWS, Rows
from mmbatch.jobs.spec.input_settings import DatasetSettings
from mmbatch.jobs.spec.locations import Location, is_url, without_secrets
from mmbatch.models.errors import JobError, cause_of, suggest


def is_saved_dataset(files: list[InputFile]) -> bool:
    names = {str(file.name) for file in files if not file.named_alone}
    return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names


def open_named_dataset(source: str, settings: DatasetSettings) -> Rows:
    """`source` is a folder, or a name on the hub."""
    import datasets

    is_path = os.path.isabs(source) or is_url(source)
    if is_path:
        files, folder = list_input(source, None)
    else:
        files = []
        folder = Path.cwd()
    if any(file.named_alone for file in files):
        raise JobError("`dataset` is for Hugging Face datasets, and the input is one file.")
    try:
        if is_saved_dataset(files):
            return open_dataset(datasets.load_from_disk(source), settings, folder)
        loaded = datasets.load_dataset(
            source, settings.config, split=settings.split, revision=settings.revision
        )
    except JobError:
        raise
    except Exception as error:  # the library has many errors, and so has each of its readers
        failure = "can't be read as" if is_path else "does not exist here, and can't be fetched as"
        raise JobError(
            without_secrets(
                f"The input {source} {failure} a Hugging Face dataset. {cause_of(error)[:400]}\n"
                "`dataset.config` and `dataset.split` choose a part of one."
            )
        ) from error
    return open_dataset(loaded, settings, folder)


def open_dataset(dataset: Any, settings: DatasetSettings, folder: Location) -> Rows:
    if isinstance(dataset, dict):
        splits = [str(split) for split in dataset]
        dataset = dataset[_choose_split(splits, settings.split)]

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        # Unlike `dataset.data`, this follows filters; unlike plain rows, it decodes no media.
        for table in dataset.with_format("arrow", columns=names).iter(BATCH_ROWS):
            yield from table.select(names).combine_chunks().to_batches()

    return Rows(dataset.features.arrow_schema, read, folder, len(dataset))


def _choose_split(splits: list[str], chosen: str | None) -> str:
    if chosen is None and len(splits) != 1:
        raise JobError(
            f"The dataset has the splits {', '.join(splits)}. Choose one with `dataset.split`."
        )
    if chosen and chosen not in splits:
        raise JobError(f"The dataset has no split '{chosen}'. {suggest(chosen, splits)}")
    return chosen or splits[0]
