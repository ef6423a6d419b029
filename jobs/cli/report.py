"""`mmbatch report`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mmbatch.jobs.report.summary import state_of


def report(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's output folder.")],
    to: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default, OUTPUT/_mmbatch/report.html."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Where the input is now, if it moved.")] = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from mmbatch.jobs.output.files import OutputFiles
    from mmbatch.jobs.report.page import write_page
    from mmbatch.jobs.report.stored import read_report

    output = os.path.expanduser(output)
    state = state_of(read_report(OutputFiles(output)))
    if state:
        typer.echo(f"State:   {state}")
    typer.echo(f"Report:  {write_page(output, to, input)}")
