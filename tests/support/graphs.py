"""The engine's ways on a GPU, on a CPU and without Triton's slow interpreter."""

import torch
import torch.nn.functional as F

from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.pipeline.engine import engine, graphs, memory, model_runner


def as_on_a_gpu(monkeypatch, factor=1):
    """A "graph" computes again from the tensors that it first had, but for attention's.

    Its results are multiplied by `factor`. Gives a list that grows with each replay.
    """
    replays, newest = [], {}

    class Newest(GatheredAttention):
        suits_graphs = True

        def __init__(self, cache, index):
            super().__init__(cache, index)
            newest["step"] = GatheredAttention(cache, index)

        def __call__(self, layer, queries, keys_and_values, *form):
            step = newest["step"]
            real = len(step.index.written)
            attended = step(layer, queries[:real], keys_and_values[:real], *form)
            return F.pad(attended, (0, 0, 0, step.index.idle_tokens))

    def capture(compute, device, pool):
        return lambda: replays.append(compute) or compute() * factor

    monkeypatch.setattr(model_runner, "choose_paged_attention", lambda *sizes: Newest)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(engine, "is_on_gpu", lambda placement: True)
    monkeypatch.setattr(memory, "peak_bytes", lambda compute, device: compute() or 1 << 20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    return replays
