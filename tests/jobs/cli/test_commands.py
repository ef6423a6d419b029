"""Commands as users type them. The tests with a cluster run them in processes of their own."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from mmbatch.models.families.reference import Reference
from tests.support.jobs import questions, read_output
from tests.support.media import movie
from tests.support.processes import COMMAND, report_of, write_job

ROWS = questions(4, 3)


def test_exit_codes(jobs, command):
    job = write_job(jobs, [*ROWS[:3], {"image": b"junk", "question": "Why?"}])
    code, text = command("run", job)
    assert (code, "1 failed" in text, "not an image" in text) == (3, True, True)
    assert command("run", job, "--set", "allow_failed=0.25")[0] == 0
    assert command("run", job, "--limit", 3)[0] == 0
    assert command("run", job, "--set", "sead=1") == (
        2, "mmbatch: The key 'sead' is unknown. Did you mean 'seed'?\n"
    )  # fmt: skip


def test_flags_alone(jobs, command, monkeypatch):
    write_job(jobs, ROWS)
    monkeypatch.chdir(jobs.folder)
    flags = [
        "--input",
        "in.parquet",
        "--output",
        "out",
        "--store",
        "s",
        "--scheduler",
        "inline",
        "--set",
        "max_tokens=2",
    ]
    code, text = command("run", *flags, "--model", jobs.model, "--prompt", "{image}Why?")
    assert (code, "12/12 rows" in text, "rows/s" in text, "4 distinct" in text) == (0, *[True] * 3)


def test_encode_then_run_then_clear(jobs, command):
    job = write_job(jobs, ROWS)
    assert command("encode", job)[0] == 0
    assert not (jobs.folder / "out").exists()
    command("run", job)
    assert (report_of(jobs)["media_encoded"], report_of(jobs)["store_hits"]) == (0, 4)
    assert "Dropped 4 entries" in command("store", "clear", "--store", jobs.folder / "store")[1]
    command("run", job, "--overwrite")
    assert report_of(jobs)["media_encoded"] == 4


def test_store_commands(jobs, command):
    def store(*arguments):
        return command("store", *arguments, "--store", jobs.folder / "store")

    assert store("stats")[0] == 2
    jobs.run(ROWS)
    assert "Entries: 4 " in store("stats")[1]
    assert "Dropped 1 entries" in store("prune", "--size", "13kB")[1]
    data = jobs.folder / "store" / "data.mdb"
    data.write_bytes(data.read_bytes().replace(b"F32", b"F16", 1))
    assert "2 entries are whole; dropped 1 damaged" in store("check")[1]
    assert jobs.run(ROWS).report["media_encoded"] == 2


def test_verify(jobs, command, monkeypatch):
    job = write_job(jobs, ROWS)
    code, text = command("verify", job, "--rows", 5)
    assert (code, "5/5 answers, 5/5 prompt lengths" in text) == (0, True)
    assert not (jobs.folder / "out").exists()
    monkeypatch.setattr(Reference, "answer", lambda *args: ("other", 1))
    code, text = command("verify", job)
    assert (code, "0/8 answers" in text) == (3, True)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--set", "bad=1"]])
def test_help_and_validation_import_no_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "distributed"}


def test_a_script_without_a_main_guard_runs_on_a_cluster(jobs, checkpoint):
    """Qwen3-VL's video has runs, positions and deepstack rows to carry between the processes."""
    rows = [{**row, "image": movie(index % 4)} for index, row in enumerate(ROWS)]
    jobs.model = checkpoint("qwen3_vl")
    job = write_job(jobs, rows, scheduler=None)
    (jobs.folder / "models.py").write_text("raise SystemExit('shadowed')")
    (jobs.folder / "script.py").write_text(
        f"import sys, mmbatch; mmbatch.run({str(job)!r}, decode_workers=2)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "script.py"], cwd=jobs.folder, check=True, timeout=240)
    assert (report_of(jobs)["media_decoded"], report_of(jobs)["media_encoded"]) == (4, 4)
    inline = jobs.run(rows)
    assert inline.report["store_hits"] == 4
    assert read_output(jobs.folder / "out") == inline.rows


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_cluster_stays_on_loopback_and_ends_with_the_driver(jobs, ending):
    job = write_job(jobs, questions(100, 6), scheduler=None, commit_seconds=0.1, max_tokens=100)
    driver = psutil.Popen([*COMMAND, "run", job], stderr=subprocess.PIPE, text=True)
    try:
        while not list(jobs.folder.glob("out/*.parquet")):
            assert driver.poll() is None
            time.sleep(0.05)
        workers = driver.children(recursive=True)
        sockets = [one for process in [driver, *workers] for one in process.net_connections()]
        assert len(workers) == 4  # the supervisor, two workers and a decoder
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    finally:
        driver.send_signal(ending)
    errors = driver.communicate(timeout=60)[1]
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert "Traceback" not in errors
    assert driver.returncode == (-ending if ending == signal.SIGKILL else 1)
    assert 0 < len(read_output(jobs.folder / "out")) < 600
