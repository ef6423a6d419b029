"""`mmbatch search` and `mmbatch duplicates`."""

import json
import os
from typing import Annotated

import typer

from mmbatch.jobs.report.summary import printable

EmbeddingsArgument = Annotated[
    str, typer.Argument(metavar="DIR", help="The output of `mmbatch encode --embeddings`.")
]
COLUMNS_SHOWN = 4


def search(
    embeddings: EmbeddingsArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Words, or an image's path.")],
    top: Annotated[int, typer.Option(min=1, help="How many rows to give.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the model is now, if it moved.")] = None,
) -> None:
    """Find the rows that are most like some words, or like an image."""
    from mmbatch.jobs.export.answers import as_plain, as_text
    from mmbatch.jobs.vectors.search import search as nearest_rows

    rows = nearest_rows(os.path.expanduser(embeddings), query, top, model)
    if as_json:
        typer.echo(json.dumps(as_plain(rows), indent=2))
        return
    names = [name for name in rows[0] if name != "score"][:COLUMNS_SHOWN] if rows else []
    lines = [["score", *names]]
    for row in rows:
        lines.append([f"{row['score']:.3f}", *(as_text(row[name])[:100] for name in names)])
    cells = [[printable(" ".join(cell.split())) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def duplicates(
    embeddings: EmbeddingsArgument,
    to: Annotated[str, typer.Option(metavar="FILE.parquet", help="The file to write.")],
    cosine: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Also group rows whose vectors are at least this alike."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
) -> None:
    """Group the copies of each picture, and mark one of each group to keep."""
    from mmbatch.jobs.vectors.duplicates import write_duplicates

    found = write_duplicates(os.path.expanduser(embeddings), to, cosine, overwrite=overwrite)
    share = found.left_out / max(found.rows, 1)
    typer.echo(f"Rows:    {found.rows:,} in all; {found.rows - found.left_out:,} to keep")
    typer.echo(f"Copies:  {found.left_out:,} ({share:.0%}), of {found.groups:,} of those")
    if found.without_vector:
        typer.echo(f"Note:    {found.without_vector:,} of the rows have no vector, and are kept.")
    typer.echo(f"Groups:  {to}")
