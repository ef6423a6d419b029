"""Which files are fetched and fingerprinted, with a stand-in for the hub."""

import os
import shutil
import time
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pytest
import transformers
from blake3 import blake3
from huggingface_hub.utils import filter_repo_objects

from mmbatch import JobError
from mmbatch.jobs.cluster.on_worker import _for_this_host
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.preflight import make_setup
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.checkpoint import Checkpoint, find_checkpoint, hashes
from mmbatch.pipeline.protocol import Mode
from tests.models.checkpoint.test_adapters import edit_config, train

UNUSED = ["model.fp32-00001-of-00001.safetensors", "model.safetensors.index.fp32.json"]
ROWS = [{"text": "Is there a cat?"}, {"text": "Is there a car?"}]


def first_release_fingerprint(folder):
    combined = blake3()
    for file in sorted(folder.iterdir()):
        combined.update(blake3(file.name.encode()).digest() + blake3(file.read_bytes()).digest())
    return combined.hexdigest()


def fingerprint(model):
    return find_checkpoint(str(model)).fingerprint()


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "hub" / "owner" / "model")


@pytest.fixture
def with_unused(model):
    for name in UNUSED:
        (model / name).write_text("{}")
    return model


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The folders under `hub` are served, into this one. A commit is named as its repository."""

    def download(name, *, revision, allow_patterns, ignore_patterns, tqdm_class):
        repository = tmp_path / "hub" / name
        assert revision in (None, repository.name)
        snapshot = tmp_path / "downloads" / repository.name
        snapshot.mkdir(parents=True, exist_ok=True)
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in filter_repo_objects(os.listdir(repository), **patterns):
            shutil.copy(repository / file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return tmp_path / "downloads"


def weights_in(folder):
    return sorted(file.name for file in folder.glob("*.safetensors"))


def test_unused_weights_are_neither_fetched_nor_hashed(checkpoint, with_unused, downloads):
    expected = first_release_fingerprint(checkpoint("llama"))
    assert fingerprint("owner/model") == fingerprint(with_unused) == expected
    assert weights_in(downloads / "model") == ["model.safetensors"]


def test_only_the_shards_of_the_index_are_fetched(model, downloads):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    loaded.save_pretrained(model, max_shard_size="200KB")
    (model / "model.safetensors").unlink(missing_ok=True)
    shards = weights_in(model)
    expected = first_release_fingerprint(model)
    (model / "consolidated.safetensors").write_text("unused")
    assert fingerprint("owner/model") == fingerprint(model) == expected
    assert weights_in(downloads / "model") == shards
    (model / shards[1]).unlink()
    with pytest.raises(JobError, match=f"lacks {shards[1]}"):
        fingerprint(model)


@pytest.mark.parametrize("from_hub", [False, True])
def test_an_output_of_the_first_release_goes_on(
    jobs, with_unused, downloads, monkeypatch, from_hub
):
    job = {"model": with_unused, "prompt": "{text}", "output": jobs.folder / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "fingerprint", lambda _: first_release_fingerprint(with_unused))
        expected = jobs.run(ROWS, **job | {"output": jobs.folder / "whole"}).column("request_hash")
        jobs.run(ROWS[:1], **job)
    if from_hub:
        job["model"] = "owner/model"
    result = jobs.run(ROWS, **job)
    assert (result.report["rows_reused"], result.column("request_hash")) == (1, expected)
    shutil.rmtree(downloads, ignore_errors=True)
    plan = plan_job(load_job(jobs.settings(input=pa.Table.from_pylist(ROWS), **job), {}))
    assert plan["rows_reused"] == 2
    assert not (downloads / "model" / UNUSED[0]).exists()
    (with_unused / "vocab.txt").write_text("new")
    with pytest.raises(JobError, match="its weights, configuration or tokenizer differ"):
        jobs.run(ROWS, **job | {"model": with_unused})


def test_a_new_output_needs_no_unused_weights(jobs, with_unused, downloads):
    job = {"model": "owner/model", "prompt": "{text}", "output": jobs.folder / "out"}
    jobs.run(ROWS, **job)
    assert jobs.run(ROWS, **job).report["rows_reused"] == 2
    assert weights_in(downloads / "model") == ["model.safetensors"]


def change_in_place(file):
    """It keeps its size, its inode and its modification time."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-4, os.SEEK_END)
        stream.write(b"\1\2\3\4")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_settled_files_are_read_once_until_they_change(model, monkeypatch):
    later = time.time() + 60
    monkeypatch.setattr(hashes.time, "time", lambda: later)
    first = fingerprint(model)
    read = []
    read_and_hash = hashes._read_and_hash
    monkeypatch.setattr(hashes, "_read_and_hash", lambda f: read.append(f.name) or read_and_hash(f))
    assert (fingerprint(model), read) == (first, [])
    time.sleep(0.02)  # past the grain of the kernel's clock
    change_in_place(model / "model.safetensors")
    assert fingerprint(model) == first_release_fingerprint(model) != first
    assert read == ["model.safetensors"]


def test_a_change_within_the_grain_of_timestamps_is_noticed(model, monkeypatch):
    weights = model / "model.safetensors"
    stat, status = Path.stat, weights.stat()
    monkeypatch.setattr(Path, "stat", lambda f, **k: status if f == weights else stat(f, **k))
    monkeypatch.setattr(hashes.time, "time", lambda: status.st_ctime + 1.9)
    first = fingerprint(model)
    change_in_place(weights)
    monkeypatch.setattr(hashes.time, "time", lambda: status.st_ctime + 60)
    assert fingerprint(model) != first


def test_another_host_finds_the_adapter_and_its_base(jobs, with_unused, downloads):
    adapter = with_unused.parent / "lora"
    train(with_unused, adapter, target_modules=["q_proj"])
    edit_config(adapter, base_model_name_or_path="owner/model")
    job = load_job(
        jobs.settings(input="a.csv", model="owner/lora", scheduler="tcp://127.0.0.1:1"), {}
    )
    setup = make_setup(job, find_checkpoint(job.model), Mode.ANSWER)
    assert setup.fingerprint == find_checkpoint(str(with_unused), None, str(adapter)).fingerprint()
    shutil.rmtree(downloads)
    assert _for_this_host(setup, setup.remote).checkpoint.adapter_folder == downloads / "lora"
    edit_config(adapter, lora_alpha=1)
    with pytest.raises(JobError, match="lora differ from the driver's"):
        _for_this_host(setup, setup.remote)
