"""Compiles the kernels that the self-check launches, for GPUs that are not here.

It is a program, since a process that interprets Triton can't compile it. It takes cases such as
`90,bfloat16,28,4,128`, and prints a line of JSON for each kernel of each.
"""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import trials
from mmbatch.models.kernels.gpu import attention, rowwise


class AbsentDevice:
    """All that Triton asks of a driver until it launches."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_case(case):
    capability, dtype, *shape = case.split(",")
    driver.set_active(AbsentDevice(int(capability)))
    placement = Placement(torch.device("cpu"), getattr(torch, dtype))

    def compile_only(kernel, grid, *arguments, **named):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **named)
        facts = {
            "case": case,
            "kernel": kernel.__name__,
            "hash": compiled.hash,
            "shared_bytes": compiled.metadata.shared,
            "uses_tensor_cores": "mma" in compiled.asm["ptx"],
        }
        print(json.dumps(facts), flush=True)

    attention.launch = rowwise.launch = compile_only
    trials.paged_attention(attention.TritonAttention, placement, 16, *map(int, shape))
    trials.rowwise(rowwise.TritonRowwise, placement)


if __name__ == "__main__":
    for one in sys.argv[1:]:
        compile_case(one)
