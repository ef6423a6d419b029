"""`mmbatch store`: looks after the embedding store."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from mmbatch.jobs.cli.job_flags import StoreOption
from mmbatch.models.cache_folder import default_store
from mmbatch.models.errors import JobError

if TYPE_CHECKING:
    from mmbatch.pipeline.store.store import Store

app = typer.Typer(help="Look after the embedding store.", no_args_is_help=True)


@app.command()
def stats(store: StoreOption = None) -> None:
    """Print how much the store holds."""
    with _opened(store) as opened:
        entries, size = opened.usage()
        typer.echo(f"Entries: {entries:,} ({_megabytes(size)}), {opened.pinned_count():,} pinned")


@app.command()
def check(store: StoreOption = None) -> None:
    """Verify every entry's checksum, and drop the damaged ones, for a run to encode again."""
    with _opened(store) as opened:
        damaged = opened.drop_damaged()
        typer.echo(f"{opened.usage()[0]:,} entries are whole; dropped {damaged:,} damaged.")


@app.command()
def prune(
    store: StoreOption = None,
    size: Annotated[str, typer.Option(help="Keep this much, the most recently used.")] = "20GB",
) -> None:
    """Drop the least recently used entries, and give the free space back to the disk."""
    try:
        capacity = TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        raise JobError(f"--size takes a size such as 500MB or 20GB, not '{size}'.") from None
    with _opened(store, capacity) as opened, _shrinking(opened):
        opened.release()


@app.command()
def clear(store: StoreOption = None) -> None:
    """Drop every entry. Jobs that are running encode again what they miss."""
    with _opened(store) as opened, _shrinking(opened):
        opened.clear()


@contextmanager
def _opened(store: Path | None, capacity: int = sys.maxsize) -> Iterator["Store"]:
    from mmbatch.pipeline.store.store import Store

    folder = store or default_store()
    if not (folder / "data.mdb").exists():
        raise JobError(f"There is no store at {folder}.")
    with closing(Store(folder, capacity)) as opened:
        yield opened
    typer.echo(f"Store:   {folder}, {_megabytes((folder / 'data.mdb').stat().st_size)} on disk")


@contextmanager
def _shrinking(store: "Store") -> Iterator[None]:
    entries, size = store.usage()
    yield
    entries_left, size_left = store.usage()
    typer.echo(f"Dropped {entries - entries_left:,} entries ({_megabytes(size - size_left)}).")
    if not store.compact():
        typer.echo("A job is using the store, so its file keeps its size, and reuses the space.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
