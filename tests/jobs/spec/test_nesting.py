"""A short text that stands for a huge value is refused."""

import json
import subprocess
import sys

import pytest
import yaml

from mmbatch import JobError
from mmbatch.jobs.spec.load import load_job, parse_assignments
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.answers.schema_types import arrow_type

MINIMAL = {"input": "in.parquet", "model": "org/name", "prompt": "{image}"}


def nine_levels(form, first="[x]"):
    levels = [f"a0: &a0 {first}"]
    for level in range(1, 10):
        levels.append(f"a{level}: &a{level} " + form % ", ".join([f"*a{level - 1}"] * 9))
    return "{" + ", ".join(levels) + "}"


def referring(keyword, levels=9, width=9):
    definitions = {"a0": {"type": "boolean"}}
    for level in range(1, levels + 1):
        parts = [{"$ref": f"#/$defs/a{level - 1}"}] * width
        if keyword == "properties":
            parts = {f"p{number}": part for number, part in enumerate(parts)}
        definitions[f"a{level}"] = {keyword: parts}
    return {"$ref": f"#/$defs/a{levels}", "$defs": definitions}


TEXTS = {
    "aliases": nine_levels("[%s]"),
    "merge keys": nine_levels("{<<: [%s]}", "{x: 1}"),
    "aliases in a key": "{? " + nine_levels("[%s]") + " : 1}",
    "a long text": f"{{a: &a {'x' * 100_000}, b: &b [{'*a,' * 99}], c: [{'*b,' * 99}]}}",
    "a cycle": "&a {x: [*a]}",
    "a merged cycle": "&a {<<: *a}",
    "brackets": "[" * 600 + "]" * 600,
    "a chain": "[&a0 x, " + ", ".join(f"&a{n + 1} [*a{n}]" for n in range(1200)) + "]",
}
UNDER_A_CAP = """
import json, resource, sys
from pathlib import Path
import psutil
from mmbatch import JobError
from mmbatch.jobs.spec.load import load_job, parse_assignments

cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
job = {"input": "a", "model": "m", "prompt": "p"}
for text in json.load(sys.stdin):
    Path("job.yaml").write_text(f"input: a\\nmodel: m\\nprompt: p\\nprocessor: {text}")
    Path("schema.yaml").write_text(text)
    for load in [
        lambda: load_job("job.yaml", {}),
        lambda: parse_assignments([f"processor={text}"]),
        lambda: load_job(job, {"schema": "schema.yaml"}),
    ]:
        try:
            load()
        except JobError as error:
            print(error)
"""


def test_yaml_under_a_cap_on_memory(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP],
        input=json.dumps(list(TEXTS.values())),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    lines = done.stdout.splitlines()
    assert ["over 1,000,000 values" in line for line in lines] == [True] * 12 + [False] * 12
    assert all("more than 100 levels" in line for line in lines[12:])


def test_values_that_are_not_yaml():
    with pytest.raises(JobError, match=r"`processor` is refused: .* 1,000,000 values"):
        load_job(MINIMAL | {"processor": yaml.safe_load(TEXTS["aliases"])}, {})
    with pytest.raises(JobError, match="100 levels"):
        parse_assignments(["a." * 5000 + "a=1"] * 2)
    for levels in (200, 5000):
        with pytest.raises(JobError, match="100 levels"):
            load_job(MINIMAL, {"schema": '{"items":' * levels + "{}" + "}" * levels})


def test_ordinary_anchors_are_read(tmp_path):
    words = [f"word{number}" for number in range(1000)]
    tasks = "".join(f"  t{number}: {{<<: *first, prompt: b}}\n" for number in range(50))
    (tmp_path / "job.yaml").write_text(
        f"input: a\nmodel: m\ntasks:\n  a: &first {{prompt: a, choices: {words}}}\n{tasks}"
    )
    assert load_job(tmp_path / "job.yaml", {}).tasks["t49"].choices == words


@pytest.mark.parametrize("use", [arrow_type, grammar_of])
@pytest.mark.parametrize("keyword", ["properties", "anyOf", "allOf"])
def test_references_that_multiply(use, keyword):
    assert use(referring(keyword, levels=2))
    with pytest.raises(JobError, match="over 10,000 parts"):
        use(referring(keyword, levels=5))
    with pytest.raises(JobError, match="over 100 levels"):
        use(referring(keyword, levels=2000, width=1))


def test_types_that_all_refer_to_each_other_have_a_grammar():
    fields = {f"p{number}": {"$ref": f"#/$defs/a{number}"} for number in range(20)}
    definitions = {f"a{number}": {"properties": fields} for number in range(20)}
    assert grammar_of({"$ref": "#/$defs/a0", "$defs": definitions})
