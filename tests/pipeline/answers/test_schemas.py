import json
import random
from typing import Literal

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from mmbatch import JobError
from mmbatch.pipeline.answers.schema_types import arrow_type
from tests.support.jobs import questions
from tests.support.web import serving

LEAVES = [
    {"type": "boolean"},
    {"type": "integer"},
    {"type": "integer", "minimum": -3, "maximum": 40},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "string", "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["cat", "cat food", "<image>", 'say "é"']},
    {"enum": [1, 10, 100]},
    {"const": "fixed"},
    {"$ref": "#/$defs/point"},
]
POINT = {"type": "object", "properties": {"x": {"enum": [0, 0.5]}}, "required": ["x"]}


def random_schema(rng, depth=0):
    kind = "object" if depth == 0 else rng.choice(["leaf"] * depth * 2 + ["object", "array", "or"])
    if kind == "leaf" or depth == 3:
        return rng.choice(LEAVES)
    if kind == "or":
        return {"anyOf": [random_schema(rng, depth + 1), {"type": "null"}]}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "maxItems": 2}
    names = rng.sample(["a", "b c", "é", "d.e"], rng.randint(1, 3))
    properties = {name: random_schema(rng, depth + 1) for name in names}
    return {"type": "object", "properties": properties, "required": names[: rng.randint(1, 3)]}


def without_absent(value, schema):
    """A struct has a null where an optional field was left out."""
    schema = schema.get("anyOf", [schema])[0]
    schema = schema.get("anyOf", [schema])[0]
    if isinstance(value, list):
        return [without_absent(one, schema["items"]) for one in value]
    if not isinstance(value, dict) or "$ref" in schema:
        return value
    kept = {k: v for k, v in value.items() if v is not None or k in schema["required"]}
    return {key: without_absent(one, schema["properties"][key]) for key, one in kept.items()}


def test_two_hundred_answers_validate_and_survive_a_rewrite(jobs, tmp_path):
    rng = random.Random(0)
    schemas = {f"t{n}": random_schema(rng) | {"$defs": {"point": POINT}} for n in range(25)}
    tasks = {name: {"prompt": "{image}{question}", "schema": one} for name, one in schemas.items()}
    settings = {"prompt": None, "tasks": tasks, "temperature": 1.0, "max_tokens": 400}
    rows = questions(2, 4)
    result = jobs.run(rows, output=tmp_path / "out", **settings)
    assert result.column("error") == [None] * 8
    for name, schema in schemas.items():
        for answer in result.column(name):
            jsonschema.validate(without_absent(answer, schema), schema)
    again = jobs.run(rows[::-1], output=tmp_path / "out", **settings)
    assert again.report["rows_reused"] == 8
    assert [again.column(name)[::-1] for name in tasks] == list(map(result.column, tasks))


class Thing(pydantic.BaseModel):
    kind: Literal["cat", "car"]
    count: int = pydantic.Field(ge=0, le=9)


class Scene(pydantic.BaseModel):
    things_in_the_image: list[Thing] = pydantic.Field(min_length=1, max_length=2)
    indoors: bool | None = None


def test_a_pydantic_model_gives_a_struct_and_forced_tokens_take_no_step(jobs, tmp_path):
    settings = {"schema": Scene, "max_tokens": 200, "logprobs": True, "output": tmp_path / "out"}
    result = jobs.run(questions(1, 2), **settings)
    things = pa.list_(pa.struct({"kind": pa.string(), "count": pa.int64()}))
    assert pq.read_table(tmp_path / "out").schema.field("response").type == pa.struct(
        {"things_in_the_image": things, "indoors": pa.bool_()}
    )
    for index, row in enumerate(result.rows):
        Scene.model_validate(row["response"])
        assert len(result.trace(index).logits) < row["output_tokens"] / 3
        assert len(row["response_logprobs"]) == row["output_tokens"]


def test_max_tokens_is_exact_and_a_cut_answer_is_an_error(jobs):
    needed = jobs.run(questions(1, 1), schema=Scene, max_tokens=200).rows[0]["output_tokens"]
    assert jobs.run(questions(1, 1), schema=Scene, max_tokens=needed).rows[0]["error"] is None
    for cap in (1, 5, needed - 1):
        row = jobs.run(questions(1, 1), schema=Scene, max_tokens=cap).rows[0]
        assert (row["response"], "cut off by max_tokens" in row["error"]) == (None, True)


def test_a_schema_from_a_file_and_from_a_batch_line(jobs, tmp_path):
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps(POINT), encoding="utf-8")
    typed = jobs.run([{"a": "Why?"}], prompt="{a}", schema=tmp_path / "a.json", max_tokens=30)
    body = {
        "messages": [{"role": "user", "content": "Why?"}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": POINT}},
    }
    (tmp_path / "a.jsonl").write_text(json.dumps({"custom_id": "1", "body": body}))
    as_text = jobs.run(tmp_path / "a.jsonl", prompt=None, max_tokens=30)
    assert json.loads(as_text.rows[0]["response"]) == typed.rows[0]["response"]


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"$ref": "#"}, "recursive"),
        ({"$ref": "other.json#/a"}, "outside the schema"),
        ({"$ref": "#/none"}, "not a valid JSON Schema"),
        ({"$ref": "#/required/first"}, "leads nowhere"),
        ({"type": ["string", "integer"]}, "one type"),
        ({"type": "object"}, "needs `properties`"),
        ({}, "`type`"),
        ({"type": "strng"}, "Did you mean 'string'"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "can't be enforced"),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_refusals(jobs, tmp_path, inner, message):
    schema = {"type": "object", "properties": {"a": inner}, "required": ["a"]}
    with pytest.raises(JobError, match=message):
        jobs.run(questions(1, 1), schema=schema, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("reference", ["#/$defs/a~1b", "#/$defs/c%20d", "#/$defs/e/anyOf/1"])
def test_a_reference_is_a_json_pointer(reference):
    flag = {"type": "boolean"}
    definitions = {"a/b": flag, "c d": flag, "e": {"anyOf": [{"type": "string"}, flag]}}
    assert arrow_type({"$ref": reference, "$defs": definitions}) == pa.bool_()


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "point.json").write_text(json.dumps(POINT))
    with serving() as server:
        for reference in (server.url("ok"), (tmp_path / "point.json").as_uri()):
            with pytest.raises(JobError, match="outside the schema"):
                arrow_type({"$ref": reference})
        assert server.connections == 0
