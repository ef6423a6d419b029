"""The flags that all job commands share, and the `Job` that they make."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job, merged_keys, parse_assignments

StoreOption = Annotated[Path | None, typer.Option(help="The embedding store's folder.")]


def with_job_flags(command: Callable[..., None]) -> Callable[..., None]:
    """For a command whose first parameter is a `Job`: typer sees the flags that build one."""
    job_flags = inspect.signature(_job_from_flags).parameters
    _, *command_flags = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        job_values = {name: values.pop(name) for name in job_flags}
        command(_job_from_flags(**job_values), **values)

    signature = inspect.Signature([*job_flags.values(), *command_flags])
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    wrapper.__annotations__ = {}
    return wrapper


def _job_from_flags(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="A job file.")
    ] = None,
    input: Annotated[
        str | None, typer.Option(help="A file, folder, glob, URL or hub dataset.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="The folder for the answers.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a folder.")] = None,
    adapter: Annotated[
        str | None, typer.Option(help="A PEFT LoRA: a hub name or a folder.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The message, with {column} for cells.")
    ] = None,
    choices: Annotated[
        str | None, typer.Option(metavar="yes,no", help="The answers to choose from.")
    ] = None,
    each: Annotated[
        str | None,
        typer.Option(help="A row for each page, scene, speech, or stretch such as 10s."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens of an answer.")] = None,
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="An OpenAI-compatible server. Repeat it for several."),
    ] = None,
    store: StoreOption = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="auto, float32, bfloat16, float16, int8 or int8-full.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="A Dask scheduler's address, or 'inline'.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Take only this many rows.")] = None,
    sample: Annotated[
        int | None, typer.Option(help="Take only this many rows, from all over the input.")
    ] = None,
    redo: Annotated[
        list[str] | None, typer.Option(metavar="TASK", help="Let this task change under its name.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Be run I, from 0, of N that fill one output.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier answers.")
    ] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY.SUB=VALUE", help="Set any job key.")
    ] = None,
) -> Job:
    flags = {
        "input": input,
        "output": output,
        "model": model,
        "adapter": adapter,
        "prompt": prompt,
        "choices": None if choices is None else choices.split(","),
        "max_tokens": max_tokens,
        "store": store,
        "device": device,
        "precision": precision,
        "scheduler": scheduler,
        "limit": limit,
        "sample": sample,
        "redo": redo or None,
        "shard": shard,
        "overwrite": overwrite or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    overrides = parse_assignments(assignments or []) | given
    if server:
        overrides = merged_keys(overrides, {"server": server})
    if each is not None:
        overrides = merged_keys(overrides, {"each": each})
    return load_job(job_file, overrides)
