"""Whole runs with `shard`, and a report that is read while a run goes on."""

import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import mmbatch
from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.run import reporting
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.spec.load import load_job
from tests.support.arrow_values import Drawer
from tests.support.jobs import questions, read_output
from tests.support.processes import report_of, write_job


def test_shards_give_the_table_of_one_run_and_n_may_change(jobs, command):
    """Two rows repeat, and under a temperature each has an answer of its own."""
    rows = [row | {"label": "a"} for row in questions(6, 2) + questions(2, 1)]
    job = write_job(jobs, rows, temperature=1.0, max_tokens=2, label="label", progress=False)
    whole = mmbatch.run(job, output=jobs.folder / "whole", store=jobs.folder / "other-store")
    out = jobs.folder / "out"

    code, printed = command("run", job, "--shard", "1/3")
    assert (code, "Not finished: 0,2." in printed) == (0, True)
    code, printed = command("report", out)
    assert (code, "State:   Shards finished: 1 of 3." in printed) == (0, True)
    assert (out / "_mmbatch" / "report.html").read_text().count("not started") == 2
    for shard in ("0/3", "2/3"):
        mmbatch.run(job, shard=shard)
    assert read_output(out) == read_output(jobs.folder / "whole")
    keys = ("finished", "rows", "media_encoded", "rows_cut_off", "labelled", "mistakes")
    total = report_of(jobs)
    assert [total[key] for key in keys] == [whole[key] for key in keys]
    assert "All 3 shards have finished." in command("report", out)[1]
    assert "are missing" not in (out / "_mmbatch" / "report.html").read_text()

    for shards in (["1/2", "0/2"], [None]):
        for shard in shards:
            mmbatch.run(job, shard=shard)
            assert read_output(out) == read_output(jobs.folder / "whole")
        assert report_of(jobs)["rows_reused"] == len(rows)
    assert not list(out.rglob("*-of-*"))
    with pytest.raises(mmbatch.JobError, match="temperature"):
        mmbatch.run(job, shard="0/2", temperature=0.5)


def test_tasks_and_kept_types_survive_a_change_of_n(jobs):
    columns = {"text": [f"Why {number}?" for number in range(6)]}
    for seed in range(20):
        drawer = Drawer(random.Random(seed), random.Random(seed), for_parquet=False)
        columns[f"c{seed}"], _ = drawer.draw(6, depth=seed % 4)
    tasks = {"a": "{text}", "c": {"prompt": "{text}", "choices": ["yes", "no"]}}
    job = jobs.settings(input=pa.table(columns), prompt=None, tasks=tasks, max_tokens=1)
    mmbatch.run(job)
    before = read_output(job["output"])
    for shard in ("0/2", "1/2"):
        assert mmbatch.run(job, shard=shard, limit=4)["rows_answered"] == 0
    assert read_output(job["output"]) == before[:4]
    for shard in ("0/2", "1/2"):
        assert mmbatch.run(job, shard=shard)["rows_answered"] == 0
    assert read_output(job["output"]) == before


@pytest.mark.parametrize("written", ["format-1", "output-2"])
def test_shards_reuse_what_a_release_wrote(tmp_path, written):
    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures", tmp_path / "all") / written
    before = read_output(folder / "output")
    for shard in ("0/2", "1/2"):
        planned = plan_job(load_job(folder / "job.yaml", {"shard": shard}))
        report = mmbatch.run(folder / "job.yaml", shard=shard)
        assert (report["rows"], report["rows_reused"]) == (planned["rows"], planned["rows_reused"])
    total = json.loads((folder / "output" / "_mmbatch" / "report.json").read_text())
    assert (total["rows"], total["rows_reused"], total["prompt_tokens"]) == (5, 4, 0)
    assert read_output(folder / "output")[: len(before)] == before


def test_the_report_is_refreshed_while_a_run_goes_on(jobs, monkeypatch):
    def write_and_note(folder, text):
        reports.append(json.loads(text))
        write(folder, text)

    reports = []
    write = OutputFolder.write_report
    monkeypatch.setattr(OutputFolder, "write_report", write_and_note)
    monkeypatch.setattr(reporting, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(reporting, "MOST_REFRESH_SHARE", float("inf"))
    last = jobs.run(questions(4, 2), commit_seconds=0, engine={"max_sequences": 2}).report
    midway = [report for report in reports if 0 < report["rows_answered"] < 8]
    assert midway
    for report in midway:
        assert (report["running"], report["rows_left"]) == (True, 8 - report["rows_answered"])
        assert report["seconds_left"] > 0 < report["rows_per_second"]
    assert (reports[-1], last["running"], last["seconds_left"]) == (last, False, 0)
    assert last["seconds"]["startup"] <= last["seconds"]["first_commit"] <= last["seconds"]["total"]
