import datasets
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError, RunError
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.report.summary import summarise
from tests.support.jobs import SYSTEM, questions
from tests.support.media import photo

ROWS = questions(3, 1)
TASKS = {
    "caption": {"prompt": "{image}Describe this image.", "max_tokens": 3, "logprobs": True},
    "has.cat": {"prompt": "{image}{question}", "choices": ["yes", "no"]},
    "count": {"prompt": "{image}How many?", "schema": {"enum": [1, 2]}},
}


@pytest.fixture
def run(jobs, tmp_path):
    def with_tasks(tasks, rows=ROWS, **settings):
        settings = {"prompt": None, "system": SYSTEM, "output": tmp_path / "out", **settings}
        return jobs.run(rows, tasks=tasks, **settings)

    return with_tasks


def only(*names):
    return {name: TASKS[name] for name in names}


def test_tasks_equal_jobs_of_their_own_and_share_the_media(jobs, run, tmp_path):
    result = run(TASKS)
    for name, task in TASKS.items():
        alone = jobs.run(ROWS, system=SYSTEM, **task)
        assert result.column(name) == alone.column("response")
        assert result.column(f"{name}_request_hash") == alone.column("request_hash")
    report = result.report
    assert (report["rows_answered"], report["media_items"], report["media_encoded"]) == (3, 3, 3)
    assert report["prompt_tokens"] == sum(result.column("prompt_tokens"))
    assert report["prefill_tokens"] < 0.45 * report["prompt_tokens"]
    loaded = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "c")
    assert set(loaded[0]["has.cat_scores"]) == {"yes", "no"}


def test_tasks_come_go_and_are_renamed_without_repeating_work(run):
    first = run(only("caption", "has.cat"))
    added = run(TASKS)
    assert added.report["prompt_tokens"] == sum(added.column("count_prompt_tokens"))
    assert added.column("has.cat_scores") == first.column("has.cat_scores")
    fewer = run({"renamed": TASKS["count"]})
    assert (fewer.report["rows_reused"], "caption" in fewer.rows[0]) == (3, False)
    back = run(TASKS)
    assert (back.report["rows_reused"], back.rows) == (3, added.rows)
    with pytest.raises(JobError, match=r"tasks\.caption\.max_tokens: was 3, is now 2"):
        run({"caption": TASKS["caption"] | {"max_tokens": 2}})


def test_a_plain_job_can_become_a_task(run):
    plain = run({}, **TASKS["caption"])
    result = run(only("caption", "count"))
    assert result.report["prompt_tokens"] == sum(result.column("count_prompt_tokens"))
    assert result.column("caption") == plain.column("response")


def test_a_failed_task_costs_no_other_its_answer(run):
    tasks = only("caption") | {"other": {"prompt": "{second}Why?"}}
    broken = run(tasks, [{**ROWS[0], "second": b"\x89PNG"}])
    row = broken.rows[0]
    assert (row["other"], row["caption_error"], row["finish_reason"]) == (None, None, "error")
    assert row["error"].startswith("task 'other', decode, column 'second'")
    again = run(tasks, [{**ROWS[0], "second": b"\x89PNG"}])
    assert (again.rows, again.report["prompt_tokens"], again.report["rows_failed"]) == ([row], 0, 1)
    mended = run(tasks, [{**ROWS[0], "second": photo(9)}])
    assert mended.report["prompt_tokens"] == mended.rows[0]["other_prompt_tokens"]


def test_scores_and_structs_are_null_where_their_task_failed(run):
    tasks = {
        "a": {"prompt": "{x}Why?", "choices": ["yes", "no"]},
        "b": {"prompt": "{y}Why?", "schema": {"properties": {"n": {"const": 1}}}, "max_tokens": 20},
    }
    rows = [{"x": b"\x89PNG", "y": photo(0)}, {"x": photo(0), "y": b"\x89PNG"}]
    for result in (run(tasks, rows), run(tasks, rows)):
        assert [one is None for one in result.column("a_scores")] == [True, False]
        assert [one is None for one in result.column("b")] == [False, True]


def test_answers_of_unfinished_rows_are_committed(run, tmp_path, monkeypatch):
    tasks = {name: {"prompt": name * 20 + "{image}"} for name in "ab"}

    add_answers = Ledger.add_answers

    def fail_after_first(self, answers):
        if self.unsaved.answers or list((tmp_path / "out").rglob("*.aside")):
            raise RunError("no row is whole yet")
        return add_answers(self, dict([next(iter(answers.items()))]))

    with monkeypatch.context() as patched, pytest.raises(RunError):
        patched.setattr(Ledger, "add_answers", fail_after_first)
        run(tasks, commit_seconds=0, engine={"max_sequences": 1})
    resumed = run(tasks)
    spared = sum(resumed.column("prompt_tokens")) - resumed.report["prompt_tokens"]
    assert spared in resumed.column("a_prompt_tokens") + resumed.column("b_prompt_tokens")
    assert not list((tmp_path / "out").rglob("*.aside"))
    assert len(pq.read_table(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"error": "a"}, "two columns named 'error'"),
        ({"a": "a", "a_error": "b"}, "two columns named 'a_error'"),
        ({"a": {"prompt": "a", "choises": []}}, "Did you mean 'choices'"),
        ({"a": {"max_tokens": 2}}, "needs a name, and a `prompt`"),
        ({"a": {"prompt": "a", "label": "questoin"}}, "Did you mean 'question'"),
    ],
)
def test_refusals(run, tasks, message):
    with pytest.raises(JobError, match=message):
        run(tasks)


def test_accuracy_covers_reused_rows_and_reads_labels_as_people_write_them(run):
    rows, choices = questions(3, 2), {"prompt": "{image}{question}", "choices": ["yes", "no"]}
    said = run({}, rows, **choices).column("response")
    wrong = {"yes": "no", "no": "yes"}[said[3]]
    labels = [
        f" {said[0].title()}.",
        str(said[1] == "yes"),
        f"{said[2] == 'yes':d}",
        wrong,
        None,
        "maybe",
    ]
    rows = [row | {"truth": label} for row, label in zip(rows, labels, strict=True)]
    report = run({}, rows, label="truth", keep=[], **choices).report
    assert (report["rows_reused"], report["labelled"], report["accuracy"]) == (6, 5, 0.6)
    matrix = report["confusion_matrix"]
    assert (matrix[wrong][said[3]], matrix["maybe"][said[5]]) == (1, 1)
    assert matrix["yes"]["yes"] + matrix["no"]["no"] == 3
    assert [one["row_index"] for one in report["mistakes"]] == [3, 5]
    assert "accuracy 60.0% (3 of 5)" in summarise(report)


def test_each_task_has_its_own_labels(run):
    first = run(TASKS).rows
    classes = datasets.ClassLabel(names=["no", "yes"])
    labelled = [
        row | {"caption": "never", "cat": classes.str2int(one["has.cat"]), "n": float(one["count"])}
        for row, one in zip(ROWS, first, strict=True)
    ]
    columns = dict(zip(TASKS, ["caption", "cat", "n"], strict=True))
    tasks = {name: task | {"label": columns[name]} for name, task in TASKS.items()}
    result = run(tasks, datasets.Dataset.from_list(labelled).cast_column("cat", classes))
    assert [one["accuracy"] for one in result.report["tasks"].values()] == [0, 1, 1]
    assert result.column("input_caption") == ["never"] * 3
