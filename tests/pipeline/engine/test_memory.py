"""The engine's memory, in bytes. A GPU's figures are stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.families.smolvlm import TileEncoder
from mmbatch.models.hardware import Placement
from mmbatch.models.nn.decoder import Decoder
from mmbatch.pipeline.engine import active_embeddings, memory
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.settings import EngineSettings
from tests.support.graphs import as_on_a_gpu
from tests.support.jobs import questions

GIB = 1 << 30


@pytest.mark.parametrize(
    ("free", "step", "halvings", "expected"),
    [(64, 2, 0, 48), (64, 5, 0, 42), (64, 2, 1, 24), (64, 2, 3, 24), (64, 80, 0, 16)],
)
def test_the_kv_cache_gets_what_a_step_leaves(free, step, halvings, expected):
    assert memory.gpu_kv_bytes(free * GIB, 80 * GIB, step * GIB, halvings) == expected * GIB


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 1024), ({"replicas": 2}, 1024), ({"replicas": 8}, 256), ({"kv_tokens": 8192}, 8192)],
)
def test_kv_caches_on_a_cpu_share_the_containers_memory(checkpoint, described, settings, expected):
    folder = checkpoint("llama")
    family = find_checkpoint(str(folder)).family.family_class()(folder, {})
    decoder = family.load_decoder(Placement(torch.device("cpu"), torch.float32))
    described.container()
    described.write({"sys/fs/cgroup/memory.max": 4096 * memory.token_bytes(decoder)})
    sampler = SimpleNamespace(end_tokens=frozenset())
    engine = Engine(decoder, EngineSettings(**settings), sampler, "")
    assert engine._scheduler.pool.size * engine._block_tokens == expected


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_the_measured_step_is_the_largest(checkpoint, monkeypatch, name):
    folder = checkpoint(name)
    family = find_checkpoint(str(folder)).family.family_class()(folder, {})
    decoder = family.load_decoder(Placement(torch.device("cpu"), torch.float32))
    taken, run = [1000], ModelRunner.run

    def taking(self, step, embeddings):
        logits = run(self, step, embeddings)
        taken.append(1000 + 100 * step.tokens + len(logits))
        return logits

    monkeypatch.setattr(ModelRunner, "run", taking)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: taken[0])
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: max(taken))
    assert memory.measure_step_bytes(decoder, 16, 200, 8) == 100 * 200 + 8


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")]
)
def test_a_gpu_too_small_for_the_largest_step_halves_it(jobs, monkeypatch, error, caplog):
    rows = questions(4, 1)
    expected = jobs.run(rows).rows
    as_on_a_gpu(monkeypatch)
    compute = Decoder.__call__

    def limited(self, batch):
        if len(batch.token_ids) > 64:
            raise error
        return compute(self, batch)

    monkeypatch.setattr(Decoder, "__call__", limited)
    assert jobs.run(rows).rows == expected
    assert "half the batch" in caplog.text


def test_requests_past_the_limit_wait_without_their_embeddings(jobs, monkeypatch):
    rows = questions(12, 2)
    expected = jobs.run(rows).rows
    held, step = [], Engine.step
    monkeypatch.setattr(
        Engine, "step", lambda self: held.append(len(self.embeddings)) or step(self)
    )
    monkeypatch.setattr(active_embeddings, "MOST_BYTES", 1)
    # A store with no room keeps only what is pinned.
    result = jobs.run(rows, store=jobs.folder / "small", store_size=1, commit_seconds=0)
    assert (result.rows, result.report["late_misses"]) == (expected, 0)
    assert max(held) == 1


def test_the_engine_gives_way_to_an_encoder_that_is_out_of_memory(jobs, monkeypatch, caplog):
    rows = questions(8, 1)
    expected = jobs.run(rows, store=jobs.folder / "other").rows
    calls, encode = [], TileEncoder.__call__

    def crowded(self, items):
        calls.append(items)
        if len(calls) > 1 and "The encoder ran out" not in caplog.text:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return encode(self, items)

    monkeypatch.setattr(TileEncoder, "__call__", crowded)
    assert jobs.run(rows).rows == expected
    assert caplog.text.count("The encoder ran out") == 1
