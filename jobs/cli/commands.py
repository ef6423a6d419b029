"""The table of commands. Each imports what is heavy only when it runs."""

import typer

from mmbatch.jobs.cli import demo, encode, export, plan, report, run, store, vectors, verify
from mmbatch.jobs.cli.job_flags import with_job_flags

app = typer.Typer(
    help="Run a multimodal model over a whole dataset, doing each piece of work once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(with_job_flags(run.run))
app.command()(with_job_flags(plan.plan))
app.command()(with_job_flags(encode.encode))
app.command()(with_job_flags(verify.verify))
app.command()(report.report)
app.command()(export.export)
app.command()(vectors.search)
app.command()(vectors.duplicates)
app.command()(demo.demo)
app.add_typer(store.app, name="store")
