"""What a release exports or documents keeps working. Add to these lists, but change no entry."""

import inspect
import json
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
import yaml

import mmbatch
from tests.support.jobs import read_output

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "surface.json").read_text())
MODEL = FIXTURES / "format-1" / "model"
# Raw pixels, so that no library's version changes their bytes.
RED, BLUE = (b"P6 2 2 255\n" + pixel * 4 for pixel in (b"\xff\0\0", b"\0\0\xff"))
ROWS = [
    {"image": RED, "question": "Is it red?", "truth": "yes"},
    {"image": BLUE, "question": "Is it red?", "truth": "no"},
    {"image": RED, "question": "Is it red?", "truth": "yes"},
    {"image": None, "question": "Où?", "truth": "no"},
]
CHOICE = {"prompt": "{image}{question}", "choices": ["yes", "no"], "label": "truth"}
JOBS = {
    "greedy": {},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 3},
    "settings": {
        "system": "Look.",
        "stop": "x",
        "processor": {"do_image_splitting": False},
        "video": {"frames": 2},
    },
    "choices": CHOICE | {"logprobs": True},
    "tasks": {
        "prompt": None,
        "tasks": {
            "red": CHOICE,
            "story": {"prompt": "{image}Tell.", "temperature": 1.0, "logprobs": True},
            "count": {"prompt": "{image}How many?", "schema": {"enum": [1, 2]}},
        },
    },
}


def main_command():
    (entry,) = entry_points(group="console_scripts", name="mmbatch")
    assert entry.value == "mmbatch.jobs.cli:main"
    from mmbatch.jobs.cli.commands import app

    return typer.main.get_command(app)


def parameters_by_command(command, name="mmbatch"):
    """Each flag's default, and each argument's by its place."""
    if hasattr(command, "commands"):
        found = {}
        for own_name, subcommand in command.commands.items():
            found |= parameters_by_command(subcommand, f"{name} {own_name}")
        return found
    defaults = {}
    for place, parameter in enumerate(command.params):
        is_flag = parameter.opts[0].startswith("--")
        defaults[parameter.opts[0] if is_flag else f"argument {place}"] = str(parameter.default)
    return {name: defaults}


def flattened(keys, prefix=""):
    flat = {}
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def default_keys():
    job = mmbatch.Job(input="rows", model="name", store="store", tasks={"a": "Why?"})
    return flattened(job.model_dump(mode="json"))


def column_types(output):
    return {field.name: str(field.type) for field in pq.read_table(output).schema}


def run_pinned(jobs, name):
    output = jobs.folder / name
    result = jobs.run(ROWS, model=MODEL, output=output, **JOBS[name])
    hashes = {key: result.column(key) for key in result.rows[0] if key.endswith("request_hash")}
    return hashes, column_types(output), result.report


def batch_hashes(jobs):
    picture = {"type": "image_url", "image_url": {"url": "red.ppm"}}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": "Why?"}]}]
    bodies = [{}, {"max_tokens": 2}, {"temperature": 1, "seed": 1}, {"stop": ["a"], "top_k": 3}]
    lines = [{"custom_id": "a", "body": {"messages": messages, **body}} for body in bodies]
    (jobs.folder / "red.ppm").write_bytes(RED)
    (jobs.folder / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return jobs.run(jobs.folder / "batch.jsonl", model=MODEL, prompt=None).column("request_hash")


def write_job(jobs, **settings):
    pq.write_table(pa.Table.from_pylist(ROWS), jobs.folder / "in.parquet")
    job = jobs.settings(input="in.parquet", output="out", model=str(MODEL), store="store")
    (jobs.folder / "job.yaml").write_text(yaml.safe_dump(job | settings))
    return jobs.folder / "job.yaml"


def test_python_names_and_arguments():
    assert {"Job", "JobError", "RunError", "run"} <= set(mmbatch.__all__)
    assert issubclass(mmbatch.JobError, ValueError)
    assert issubclass(mmbatch.RunError, RuntimeError)
    job, overrides = inspect.signature(mmbatch.run).parameters.values()
    assert (job.name, job.default, job.kind) == ("job", None, job.POSITIONAL_OR_KEYWORD)
    assert overrides.kind == overrides.VAR_KEYWORD


def test_a_job_is_a_path_a_dict_or_an_object(jobs):
    file = write_job(jobs)
    keys = jobs.settings(input=pa.Table.from_pylist(ROWS), model=MODEL, output=jobs.folder / "out")
    for job in (file, str(file), keys, mmbatch.Job(**keys)):
        assert mmbatch.run(job, limit=2)["rows"] == 2
    assert mmbatch.run(**keys)["rows_reused"] == 3


def test_commands_and_flags():
    found = parameters_by_command(main_command())
    for command, defaults in RELEASED["commands"].items():
        assert defaults.items() <= found[command].items(), command


def test_job_keys_and_their_defaults():
    found = default_keys()
    assert {key: found[key] for key in RELEASED["job_keys"]} == RELEASED["job_keys"]


@pytest.mark.parametrize("name", JOBS)
def test_request_hashes_columns_and_report_keys(jobs, name):
    """A changed hash would make users pay for their answers again."""
    hashes, columns, report = run_pinned(jobs, name)
    released = RELEASED["jobs"][name]
    assert hashes == released["hashes"]
    assert list(columns.items()) == list(released["columns"].items())
    assert set(released["report_keys"]) <= set(report)
    assert set(RELEASED["seconds"]) <= set(report["seconds"])
    assert set(RELEASED["versions"]) <= set(report["versions"])
    assert (hashes["request_hash"][0] == hashes["request_hash"][2]) == (
        name not in ("sampled", "tasks")
    )


def test_request_hashes_of_batch_lines(jobs):
    assert batch_hashes(jobs) == RELEASED["batch_hashes"]


def test_embeddings_and_the_plan(jobs, command):
    file, vectors = write_job(jobs, limit=2), jobs.folder / "vectors"
    assert set(RELEASED["plan_keys"]) <= set(json.loads(command("plan", file, "--json")[1]))
    assert command("encode", file, "--embeddings", vectors)[0] == 0
    assert column_types(vectors) == RELEASED["embeddings"]["columns"]
    assert [row["request_hash"] for row in read_output(vectors)] == RELEASED["embeddings"]["hashes"]


def test_exit_codes(jobs, command, monkeypatch):
    file = write_job(jobs)
    assert command("run", file)[0] == 0
    assert command("run", file, "--set", "no_such_key=1")[0] == 2
    assert command("run", file, "--overwrite", "--set", "limits.bytes=1")[0] == 3
    shutil.rmtree(jobs.folder / "out")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    assert command("run", file)[0] == 1
