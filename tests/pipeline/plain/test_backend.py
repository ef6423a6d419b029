"""The back end keeps the engine's promises: its answers, its reuse, and that rows fail alone."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.verify import verify_job
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError
from mmbatch.pipeline.plain.runner import Decoding, Runner
from mmbatch.pipeline.protocol import Mode
from tests.support.jobs import SYSTEM, questions
from tests.support.media import movie

PLAIN = {"backend": "transformers"}
SCHEMA = {
    "properties": {"animal": {"enum": ["cat", "cart"]}, "is_seen": {"type": "boolean"}},
    "required": ["animal", "is_seen"],
}


def job_of(jobs, rows, **settings):
    return Job(**jobs.settings(input=pa.Table.from_pylist(rows), **PLAIN, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"system": SYSTEM, "logprobs": True},
        {"choices": ["yes", "no", "a cat", "a cart", "a cat too"], "logprobs": True},
        {"schema": SCHEMA, "max_tokens": 60},
        {"stop": list("aeiou"), "max_tokens": 12},
        {"temperature": 1.0, "top_p": 0.9, "seed": 3},
        {"prompt": "{video}{question}"},
        {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "logprobs": True, "max_tokens": 12},
        {"image": {"max_pixels": 1024}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_engines_answers(jobs, settings):
    rows = questions(2, 3)
    if "prompt" in settings:
        rows = [{"video": movie(0), "question": row["question"]} for row in rows]
    engine = jobs.run(rows, **settings)
    plain = jobs.run(rows, **settings, **PLAIN)
    assert plain.column("error") == [None] * 6
    assert (engine.report["backend"], plain.report["backend"]) == ("engine", "transformers")
    for ours, theirs in zip(plain.rows, engine.rows, strict=True):
        for name, value in theirs.items():
            if name.endswith(("scores", "logprobs")):
                value = pytest.approx(value, abs=1e-4)
            assert ours[name] == value


def test_a_batch_lines_own_keys(jobs, tmp_path):
    bodies = [{"max_tokens": 2}, {"max_tokens": 4, "temperature": 1.0}, {"repetition_penalty": 3}]
    with (tmp_path / "lines.jsonl").open("w") as file:
        for number, body in enumerate(bodies):
            body["messages"] = [{"role": "user", "content": "Is there a cat?"}]
            line = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    engine = jobs.run(tmp_path / "lines.jsonl", prompt=None)
    plain = jobs.run(tmp_path / "lines.jsonl", prompt=None, **PLAIN)
    assert plain.column("output_tokens") == [2, 4, 5]
    assert plain.column("response") == engine.column("response")


def test_other_questions_encode_nothing(jobs, plain_checkpoint):
    model = plain_checkpoint("gemma3")
    settings = {"model": model, "prompt": "{image}Say: {question}", "logprobs": True, **PLAIN}
    fresh = jobs.run(questions(), **settings, store=jobs.folder / "other")
    run_job(job_of(jobs, questions(), model=model), Mode.ENCODE)
    warm = jobs.run(questions(), **settings)
    counts = [warm.report[name] for name in ("media_decoded", "media_encoded", "store_hits")]
    assert counts == [0, 0, 3]
    assert warm.rows == fresh.rows


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_users_text_stays_text(jobs, plain_checkpoint, name):
    model = plain_checkpoint(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    controls = tokenizer.added_tokens_decoder
    texts = ["Why?", " ".join(token.content for token in controls.values()) + "\ufdd0"]
    rows = [{**questions(1, 1)[0], "question": text} for text in texts]
    result = jobs.run(rows, model=model, **PLAIN)
    harmless, spelled = (result.trace(row).prompt for row in range(2))
    assert [id for id in spelled if id in controls] == [id for id in harmless if id in controls]
    assert texts[1] in tokenizer.decode(spelled)


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_bad_cells_fail_alone(jobs, plain_checkpoint, name):
    good, other = questions(2, 1)
    rows = [
        good,
        {**good, "question": "cat " * 10**6},
        {**good, "image": good["image"][:80]},
        other,
    ]
    errors = jobs.run(rows, model=plain_checkpoint(name), **PLAIN).column("error")
    assert errors[0] is errors[3] is None
    assert "context length of 1024" in errors[1]
    assert errors[2].startswith("decode, column 'image'")


@pytest.mark.parametrize("choices", [None, ["yes", "no"]])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (IndexError("no such row"), "no such row"),
        (MemoryError(), "out of memory"),
        (None, "finite"),
    ],
)
def test_a_row_that_breaks_the_model_fails_alone(jobs, monkeypatch, fault, cause, choices):
    rows = [{"question": text} for text in ("Why?", "What?", "Who~", "Where is it?", "When?")]
    settings = {"prompt": "{question}", "choices": choices, **PLAIN}
    expected = jobs.run(rows, **settings).column("response")
    mark = transformers.AutoTokenizer.from_pretrained(jobs.model).convert_tokens_to_ids("~")
    take = Decoding.take

    def faulty(self, outputs):
        is_bad = (self.token_ids[:, :-4] == mark).any(1)
        if fault and is_bad.any():
            raise fault
        outputs.logits[is_bad] = torch.nan
        take(self, outputs)

    monkeypatch.setattr(Decoding, "take", faulty)
    result = jobs.run(rows, **settings)
    assert result.column("response") == [*expected[:2], None, *expected[3:]]
    assert cause in result.column("error")[2]


def test_batches_are_by_length_and_halve_when_memory_runs_out(jobs, monkeypatch):
    rows = [{"question": f"{number} " + "cat " * 60 * (number % 2)} for number in range(10)]
    expected = jobs.run(rows, prompt="{question}").column("response")
    batches, start = [], Runner.start

    def short_of_memory(self, rows):
        if len(rows) > 4:
            raise torch.OutOfMemoryError
        batches.append([row.length for row in rows])
        return start(self, rows)

    monkeypatch.setattr(Runner, "start", short_of_memory)
    assert jobs.run(rows, prompt="{question}", **PLAIN).column("response") == expected
    assert max(map(len, batches)) == 4
    assert all(len(set(lengths)) == 1 for lengths in batches)


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_plan_foretells_the_run(jobs, plain_checkpoint, name):
    model = plain_checkpoint(name)
    jobs.run(questions(1, 1), model=model, **PLAIN)
    plan = plan_job(job_of(jobs, questions(), model=model))
    report = jobs.run(questions(), model=model, **PLAIN).report
    for count in ("prompt_tokens", "prefill_tokens", "store_hits"):
        assert plan[count] == report[count]
    assert plan["media_to_encode"] == {"llava": 2, "qwen3_vl": 9}[name]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [("gemma3", "{image}{question}"), ("llava", "{image}Why?"), ("trocr", "{image}")],
)
def test_verify(jobs, plain_checkpoint, name, prompt):
    job = job_of(jobs, questions(2, 1), model=plain_checkpoint(name), prompt=prompt)
    lines = verify_job(job, 2).lines
    assert lines == ["Agreement with transformers: 2/2 answers, 2/2 prompt lengths."]


def test_embeddings_are_the_engines(jobs):
    vectors = []
    for backend in ("engine", "transformers"):
        job = job_of(jobs, questions(2, 1)).model_copy(update={"backend": backend})
        run_job(job, Mode.EMBED)
        vectors.append(pq.read_table(job.output).sort_by("row_index")["embedding"].to_pylist())
    assert torch.allclose(torch.tensor(vectors[0]), torch.tensor(vectors[1]), atol=1e-5)


def test_refusals(jobs, plain_checkpoint):
    with pytest.raises(JobError, match="`encode` has nothing to keep"):
        run_job(job_of(jobs, questions(), model=plain_checkpoint("qwen3_vl")), Mode.ENCODE)
    with pytest.raises(JobError, match="int8 is for the engine"):
        jobs.run(questions(), precision="int8", **PLAIN)
    with pytest.raises(JobError, match="can't run this model: it is an encoder-decoder"):
        jobs.run(questions(), model=plain_checkpoint("trocr"), prompt="{image}", backend="engine")
