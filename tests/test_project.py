"""What is shipped: the wheel, the example jobs and the demo."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mmbatch.jobs.cli.demo_data import JOB, format_answers, write_demo
from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from tests.support.jobs import questions
from tests.support.media import melody, movie, wav

ROOT = Path(__file__).parent.parent
PACKAGES = ("jobs", "models", "pipeline")
NATIVE = "models/kernels/native/*.[ch]"
PAGES = "jobs/report/*.html"


def test_the_wheel_holds_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build"))
    subprocess.run(
        [sys.executable, "-m", "build", "-q", "--wheel", "-o", tmp_path, source], check=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    modules = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    modules += [path.relative_to(ROOT) for files in (NATIVE, PAGES) for path in ROOT.glob(files)]
    expected = {f"mmbatch/{name}" for name in [*modules, "__init__.py", "__main__.py", "py.typed"]}
    assert {name for name in names if "dist-info" not in name} == expected


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_example_jobs_run(jobs, checkpoint, config):
    job = load_job(config, {})
    settings = job.model_dump(exclude_unset=True, exclude={"input", "output", "model"})
    if "size" in settings.get("processor", {}):
        settings["processor"]["size"] = {"longest_edge": 64}  # the tiny model's tiles are small
    rows = [{**row, "video": movie(0), "audio": wav(melody(0))} for row in questions(2, 1)]
    model = checkpoint("whisper" if "whisper" in job.model else "smolvlm")
    assert jobs.run(rows, model=model, **{"prompt": None} | settings).column("error") == [
        None,
        None,
    ]


def test_the_demo_on_real_weights(tmp_path):
    job = load_job(write_demo(tmp_path), {"scheduler": "inline", "limit": 8})
    assert job.model == JOB["model"]
    report = run_job(job)
    assert (report["media_items"], report["media_encoded"], report["rows_failed"]) == (8, 4, 0)
    lines = format_answers(job.output).splitlines()
    assert "blue" in lines[1].split("?")[1]
    assert "triangle" in lines[6].split("?")[1]
