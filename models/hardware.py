"""Chooses the device and the float type from what the machine has."""

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from numpy.typing import NDArray

from mmbatch.models.errors import JobError

OVERLAPPED_BYTES = 1 << 19
BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")  # emulated, it is slower than float32


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    int8: bool = False  # for the encoder's linear layers
    int8_decoder: bool = False  # for the decoder's too; all else is in `dtype`

    @property
    def precision(self) -> str:
        if self.int8_decoder:
            return "int8-full"
        return "int8" if self.int8 else str(self.dtype).removeprefix("torch.")

    @property
    def arithmetic(self) -> str:
        """The encoder's, for keys. Beside int8, the float type is the hardware's choice."""
        return f"int8 and int16 in {self.dtype}" if self.int8 else self.precision

    def in_floats(self) -> "Placement":
        return Placement(self.device, self.dtype)

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """To a GPU through pinned memory, so that the host goes on while it is copied.

    A large copy takes a stream of its own, and so overlaps with what the GPU is computing.
    """
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    if tensor.nbytes < OVERLAPPED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    copying = _copy_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)
    return tensor


def start_copy_to_host(tensors: dict[str, torch.Tensor]) -> Callable[[], dict[str, torch.Tensor]]:
    """Neither the host nor the GPU's work waits. The result does, and any thread may call it."""
    device = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)
    if device is None:
        return lambda: tensors
    copying = _copy_stream(device, "to the host")
    copying.wait_stream(torch.cuda.current_stream(device))
    copies = dict(tensors)
    with torch.cuda.stream(copying):
        for name, tensor in tensors.items():
            if tensor.is_cuda:
                pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
                copies[name] = pinned.copy_(tensor, non_blocking=True)
                tensor.record_stream(copying)
    copied = torch.cuda.Event(blocking=True)  # its waiter sleeps, and leaves the core to others
    copied.record(copying)

    def wait() -> dict[str, torch.Tensor]:
        with torch.cuda.device(device):
            copied.synchronize()
        return copies

    return wait


@functools.cache
def _copy_stream(device: torch.device, direction: str = "to the device") -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # CUDA's driver and libraries also allocate, outside torch's allocator.
    causes = ("allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return any(cause in str(error) for cause in causes)


def return_freed_memory() -> None:
    """Packing weights leaves holes in the heap, which the allocators would otherwise keep."""
    torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Workers keep freed memory to spare page faults. It can go when another stage's turn comes."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def cpu_has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def visible_gpus() -> list[str]:
    """The UUID of each GPU that this process sees, in torch's order.

    Numbers won't do: under Slurm or in a container, each process may call its own GPU 0.
    """
    if not torch.cuda.is_available():
        return []
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    gpus = []
    for index in range(torch.cuda.device_count()):
        if index < len(names) and names[index].startswith("MIG-"):
            gpus.append(names[index])  # a driver may give a slice the UUID of its whole GPU
        else:
            gpus.append(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
    return gpus


def choose_placement(device: str = "auto", precision: str = "auto", index: int = 0) -> Placement:
    """Resolve a job's `device` and `precision`. `index` counts the visible GPUs."""
    if device == "cuda" and not torch.cuda.is_available():
        raise JobError("The job asks for device cuda, but torch sees no GPU. Use --device cpu.")
    if device != "cpu" and torch.cuda.is_available():
        chosen = torch.device("cuda", index)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for each new shape
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        fastest = torch.bfloat16 if native else torch.float16
    else:
        chosen = torch.device("cpu")
        fastest = torch.bfloat16 if cpu_has(*BFLOAT16_FEATURES) else torch.float32
    if precision in ("int8", "int8-full"):
        return Placement(chosen, fastest, int8=True, int8_decoder=precision == "int8-full")
    return Placement(chosen, fastest if precision == "auto" else getattr(torch, precision))
