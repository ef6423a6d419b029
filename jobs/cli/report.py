"""`mmbatch report`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mmbatch.jobs.report.summary import state_of


def report(
    outputs: Annotated[
        list[str],
        typer.Argument(metavar="OUTPUT...", help="A run's output folder, or several to compare."),
    ],
    to: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default, OUTPUT/_mmbatch/report.html."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Where the input is now, if it moved.")] = None,
) -> None:
    """Write one self-contained HTML page about a run, or about where outputs differ."""
    output, *others = map(os.path.expanduser, outputs)
    if others:
        _compare([output, *others], to, input)
        return
    from mmbatch.jobs.output.files import OutputFiles
    from mmbatch.jobs.report.page import write_page
    from mmbatch.jobs.report.stored import read_report

    state = state_of(read_report(OutputFiles(output)))
    if state:
        typer.echo(f"State:   {state}")
    typer.echo(f"Report:  {write_page(output, to, input)}")


def _compare(outputs: list[str], to: Path | None, source: str | None) -> None:
    from mmbatch.jobs.compare.comparison import Comparison
    from mmbatch.jobs.compare.page import write_comparison
    from mmbatch.jobs.compare.tables import summarise_comparison

    comparison = Comparison(outputs)
    typer.echo(summarise_comparison(comparison))
    typer.echo(f"Report:  {write_comparison(comparison, to, source)}")
