"""Crashes, hangs, memory and disks."""

import itertools
import subprocess

import pytest
import torch

from mmbatch import RunError
from mmbatch.jobs.cluster.inline import InlineCluster
from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.media import isolated
from mmbatch.pipeline.stages import prepare
from mmbatch.pipeline.stages.replica import Replica
from tests.support.jobs import questions, read_output
from tests.support.media import photo
from tests.support.processes import with_startup_code

ROWS = questions(4, 3)
BAD_DECODER = """
import ctypes, re
from PIL import Image
real = Image.open
def open_badly(stream, *args, **options):
    if stream.getvalue() == b"crash":
        ctypes.string_at(0)
    if stream.getvalue() == b"hang":
        re.match("(a+)+b", "a" * 99)  # holds the interpreter's lock
    return real(stream, *args, **options)
Image.open = open_badly
"""


def test_a_file_that_crashes_or_hangs_the_decoder_fails_alone(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", with_startup_code(tmp_path / "site", BAD_DECODER)["PYTHONPATH"]
    )
    decoder = isolated.IsolatedDecoder()
    for module in (isolated, prepare):
        monkeypatch.setattr(module, "DECODER", decoder)
    bad = [{"image": content, "question": "Why?"} for content in (b"crash", b"hang")]
    errors = jobs.run([*bad, *ROWS], limits={"decode_seconds": 2}).column("error")
    assert "decode, column 'image': the file crashed the decoder" in errors[0]
    assert "limits.decode_seconds" in errors[1]
    assert errors[2:] == [None] * len(ROWS)


def failing_steps(monkeypatch, fails):
    run, sizes = ModelRunner.run, []

    def limited(self, step, embeddings):
        if fails(step):
            raise torch.OutOfMemoryError
        sizes.append(sum(chunk.stop - chunk.start for chunk in step.chunks))
        return run(self, step, embeddings)

    monkeypatch.setattr(ModelRunner, "run", limited)
    return sizes


def test_out_of_memory_shrinks_the_batch(jobs, monkeypatch, caplog):
    expected = jobs.run(ROWS).rows
    sizes = failing_steps(
        monkeypatch, lambda step: sum(c.stop - c.start for c in step.chunks) > 100
    )
    assert jobs.run(ROWS).rows == expected
    assert max(sizes) > 16
    assert "half the batch" in caplog.text


def test_a_row_that_never_fits_in_memory_fails_alone(jobs, monkeypatch):
    failing_steps(monkeypatch, lambda step: any(chunk.stop > 200 for chunk in step.chunks))
    errors = jobs.run([{"image": photo(0), "question": "cat " * 200}, *ROWS]).column("error")
    assert "out of memory" in errors[0]
    assert errors[1:] == [None] * len(ROWS)


def dying_workers(monkeypatch, dies):
    submit = InlineCluster.submit

    def fragile(self, setup, worker, function, *args, **kwargs):
        if dies(function.__name__, args):
            raise WorkerLost(worker)
        return submit(self, setup, worker, function, *args, **kwargs)

    monkeypatch.setattr(InlineCluster, "submit", fragile)


def test_a_row_that_kills_its_worker_fails_alone(jobs, monkeypatch):
    expected = jobs.run(ROWS).rows
    poison = bytes.fromhex(expected[5]["request_hash"])
    dying_workers(monkeypatch, lambda method, args: method == "generate" and poison in args[0])
    result = jobs.run(ROWS)
    assert "a worker died 5 times" in result.rows.pop(5)["error"]
    assert result.rows == expected[:5] + expected[6:]


@pytest.mark.parametrize(
    ("method", "message"), [("hardware", "loaded the model"), ("look_up", "no row answered")]
)
def test_workers_that_always_die_end_the_run(jobs, monkeypatch, method, message):
    dying_workers(monkeypatch, lambda called, args: called == method)
    with pytest.raises(RunError, match=message):
        jobs.run(questions(40, 1))


def test_a_replica_that_restarted_unnoticed_gets_its_rows_again(jobs, monkeypatch):
    expected, generate, calls = jobs.run(ROWS).rows, Replica.generate, itertools.count()

    def forget_once(self, *args, **kwargs):
        if next(calls) == 1:
            self.reset(0)
        return generate(self, *args, **kwargs)

    monkeypatch.setattr(Replica, "generate", forget_once)
    result = jobs.run(ROWS)
    assert (result.rows, result.report["worker_losses"]) == (expected, 1)


JUNK = [{"image": b"<html>%d" % n, "question": "Why?"} for n in range(1000)]


def test_one_cause_in_nearly_every_row_stops_the_run(jobs, tmp_path):
    with pytest.raises(RunError, match=r"nearly every row fails alike:\n.*not an image"):
        jobs.run(JUNK + ROWS, output=tmp_path / "out")
    assert 100 <= len(read_output(tmp_path / "out")) < 500
    assert jobs.run(JUNK + ROWS, allow_failed=1).report["rows_failed"] == 1000


def test_bad_rows_at_the_inputs_start_are_no_reason_to_stop(jobs):
    good = [{"image": photo(0), "question": f"Why {n}?"} for n in range(150)]
    report = jobs.run(JUNK[:400] + good, max_tokens=1).report
    assert (report["rows_failed"], report["rows_answered"]) == (400, 150)


def test_a_wrong_media_root_stops_before_the_model_loads(jobs, monkeypatch):
    monkeypatch.setattr(InlineCluster, "submit", None)
    with pytest.raises(RunError, match=r"can't read .*0\.jpg"):
        jobs.run([{"image": f"{n}.jpg", "question": "Why?"} for n in range(200)])


def test_one_bad_item_in_many_rows_is_one_failure(jobs):
    rows = [{"image": b"junk", "question": f"Why {n}?"} for n in range(900)]
    assert jobs.run(rows + ROWS).report["rows_failed"] == 900


def test_retrying_only_the_failed_rows_is_no_reason_to_stop(jobs, tmp_path):
    rows = JUNK[:400] + ROWS[:1] * 400
    jobs.run(rows, output=tmp_path / "out", allow_failed=1)
    assert jobs.run(rows, output=tmp_path / "out").report["rows_failed"] == 400


def test_a_file_replaced_behind_its_path_counts_as_changed(jobs, tmp_path):
    rows, results = [{"image": str(tmp_path / f"{n}.png"), "question": "Why?"} for n in (0, 1)], []
    for seeds in [(0, 1), (0, 2)]:
        for number, seed in enumerate(seeds):
            (tmp_path / f"{number}.png").write_bytes(photo(seed))
        results.append(jobs.run(rows, output=tmp_path / "out"))
    assert results[0].column("error") == [None, None]
    assert results[1].report["rows_reused"] == 1
    assert results[1].rows == jobs.run(rows).rows != results[0].rows


@pytest.fixture
def small_disk(tmp_path):
    """A function that resizes a real filesystem, and returns its folder."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")

    def resize(size):
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        return disk

    yield resize
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("key", "size"), [("output", "24k"), ("store", "256k")])
def test_a_full_disk_is_named_and_the_job_resumes(jobs, tmp_path, small_disk, key, size):
    rows = questions(60, 1)
    job = {"output": tmp_path / "out", "commit_seconds": 0, key: small_disk(size) / key}
    job["engine"] = {"max_sequences": 2}  # so that parts are written before the input ends
    with pytest.raises(RunError, match=r"No space left|disk is full"):
        jobs.run(rows, **job)
    small_disk("64m")
    resumed = jobs.run(rows, **job)
    assert resumed.report["rows_reused"] > 0
    assert resumed.rows == jobs.run(rows).rows
