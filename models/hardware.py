"""Chooses the device and the float type from what the machine has."""

import ctypes
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from numpy.typing import NDArray

from mmbatch.models.errors import JobError


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available


def to_device(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """To a GPU through pinned memory, so that the host goes on while it is copied."""
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )


def return_freed_memory() -> None:
    """Packing weights leaves holes in the heap, which the allocators would otherwise keep."""
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cpu_has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 products run in hardware; emulated, they are slower than float32."""
    return cpu_has("avx512_bf16", "amx_bf16", "bf16")


def choose_placement(device: str = "auto", precision: str = "auto", index: int = 0) -> Placement:
    """Resolve a job's `device` and `precision` for replica number `index`."""
    if device == "cuda" and not torch.cuda.is_available():
        raise JobError("The job asks for device cuda, but torch sees no GPU. Use --device cpu.")
    if device != "cpu" and torch.cuda.is_available():
        chosen = torch.device("cuda", index)
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        fastest = torch.bfloat16 if native else torch.float16
    else:
        chosen = torch.device("cpu")
        fastest = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    return Placement(chosen, fastest if precision == "auto" else getattr(torch, precision))
