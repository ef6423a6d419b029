"""`mmbatch export`."""

import os
import sys
from typing import Annotated

import typer

from mmbatch.jobs.cli.exit_codes import ROWS_FAILED


def export(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's output folder.")],
    to: Annotated[str, typer.Option(metavar="PATH", help="The file or the folder to write.")],
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="parquet, jsonl, csv, openai, sidecars, text, srt or vtt. "
            "The first three may be left to PATH's extension.",
        ),
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="The answer to write. By default, the job's only one.")
    ] = None,
    name_column: Annotated[
        str | None, typer.Option(help="The column that names each row's file, if it is not found.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files.")] = False,
) -> None:
    """Write an output's rows in the input's order: as one file, or as one for each media file."""
    from mmbatch.jobs.export.export import export_output

    counts = export_output(
        os.path.expanduser(output),
        to,
        form,
        column=column,
        name_column=name_column,
        overwrite=overwrite,
    )
    typer.echo(f"Rows:    {counts.rows:,} in all; {counts.failed:,} failed")
    unwritten = f"; {counts.unwritten:,} could not be" if counts.unwritten else ""
    typer.echo(f"Files:   {counts.files:,} written to {to}{unwritten}")
    for note in counts.notes:
        typer.echo(f"Note:    {note}")
    if counts.unwritten:
        sys.exit(ROWS_FAILED)
