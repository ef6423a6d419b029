import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmbatch
from mmbatch import JobError
from tests.support.jobs import assert_matches, chat_of
from tests.support.media import photo

ROWS = [{"image": photo(seed), "question": "Why?"} for seed in range(6)]


@pytest.fixture
def examples(tmp_path):
    for seed in (10, 11):
        (tmp_path / f"{seed}.png").write_bytes(photo(seed))
    return [
        {"image": tmp_path / "10.png", "question": "What?", "answer": "A cat."},
        {"image": tmp_path / "11.png", "question": "Who?", "answer": {"n": 1}},
    ]


def test_examples_are_turns_that_are_computed_once(jobs, examples, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    result = jobs.run(str(tmp_path / "in.parquet"), examples=examples, system="Be brief.")
    turns = chat_of(photo(10), "What?", system="Be brief.")
    turns.append({"role": "assistant", "content": [{"type": "text", "text": "A cat."}]})
    turns += chat_of(photo(11), "Who?")
    turns.append({"role": "assistant", "content": [{"type": "text", "text": '{"n": 1}'}]})
    assert_matches(result, jobs.model, [turns + chat_of(row["image"], "Why?") for row in ROWS])
    plain = jobs.run(ROWS, system="Be brief.")
    added = result.rows[0]["prompt_tokens"] - plain.rows[0]["prompt_tokens"]
    assert result.report["prefill_tokens"] == plain.report["prefill_tokens"] + added
    assert (result.report["media_unique"], result.report["media_encoded"]) == (6, 8)


def test_paths_start_at_the_job_file_and_count_by_their_bytes(jobs, examples, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    keys = jobs.settings(input="in.parquet", examples=[examples[0] | {"image": "10.png"}])
    (tmp_path / "job.json").write_text(json.dumps(keys, default=str))
    assert mmbatch.run(tmp_path / "job.json")["rows_answered"] == 6
    (tmp_path / "10.png").rename(tmp_path / "moved.png")
    moved = [examples[0] | {"image": tmp_path / "moved.png"}]
    assert mmbatch.run(tmp_path / "job.json", examples=moved)["rows_reused"] == 6
    with pytest.raises(JobError, match="examples: was"):
        mmbatch.run(tmp_path / "job.json", examples=[moved[0] | {"answer": "A dog."}])


def test_shards_and_excerpts_go_by_the_rows_own_media(jobs, examples):
    def ids(**keys):
        return jobs.run(ROWS, shard="0/2", **keys).column("row_index")

    assert ids(examples=examples) == ids()
    assert jobs.run(ROWS[:1], examples=examples, each="page").column("error") == [None]


def test_the_report_has_no_secret_of_an_example():
    example = {"image": "https://me:secret@host.example/a.png", "answer": "A cat."}
    job = mmbatch.Job(input="a", model="b", tasks={"a": "{image}"}, examples=[example])
    assert "secret" not in json.dumps(job.describe())


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        ({"image": "gone.png"}, {}, "no file"),
        ({"qestion": "x"}, {}, "Did you mean 'question'"),
        ({"answer": "maybe"}, {"choices": ["yes", "no"]}, "not among the `choices`"),
        ({"image": b"bytes"}, {}, "media as paths or URLs"),
    ],
)
def test_a_wrong_example_is_refused(jobs, examples, change, keys, cause):
    with pytest.raises(JobError, match=cause):
        jobs.run(ROWS, examples=[examples[0] | change], **keys)
