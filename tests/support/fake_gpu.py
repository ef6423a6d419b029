"""Lets a model load under `FakeTensorMode`, on a GPU that isn't there.

A fake tensor refuses to meet one of another device, and to give its values.
"""

import math

import numpy as np
import torch

from mmbatch.models import hardware
from mmbatch.models.kernels import selection
from mmbatch.models.nn.stored import StoredTensors
from mmbatch.models.nn.weights import Weights


def fake_gpu(monkeypatch, folder, dtype):
    placement = hardware.Placement(torch.device("cuda", 0), dtype)
    shapes, empty = StoredTensors(folder).shapes(), torch.empty

    def fake_weight(self, name):
        return empty(shapes[self._prefix + name], device=placement.device, dtype=dtype)

    def unpinned(*shape, pin_memory=False, **options):
        """Pinned memory is on the host, where NumPy may fill it."""
        tensor = empty(*shape, **options)
        if pin_memory:
            kind = str(tensor.dtype).removeprefix("torch.")
            tensor.numpy = lambda: np.empty(tensor.shape, kind)
        return tensor

    monkeypatch.setenv("MMBATCH_KERNELS", "portable")
    monkeypatch.setattr(selection, "passes_check", lambda *arguments: True)
    monkeypatch.setattr(Weights, "__getitem__", fake_weight)
    monkeypatch.setattr(torch, "empty", unpinned)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(hardware, "OVERLAPPED_BYTES", math.inf)
    return placement
