"""Compiles the kernels once for each machine, into the user's cache. It needs no torch."""

import ctypes
import functools
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from mmbatch.models.cache_folder import cache_folder

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = ("-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
logger = logging.getLogger("mmbatch")


@functools.cache
def library(*flags: str) -> ctypes.CDLL | None:
    """None without a compiler, or where MMBATCH_KERNELS is `portable`."""
    try:
        file = compiled(*flags)
        return ctypes.CDLL(str(file)) if file else None
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or error
        logger.warning("The compiled kernels can't be used, so runs are slower: %.300s", cause)
        return None


def wants_portable() -> bool:
    return os.environ.get("MMBATCH_KERNELS") == "portable"


def compiled(*flags: str) -> Path | None:
    """The library's file, built if need be. It raises if a compiler is present but fails."""
    if wants_portable():
        return None
    compiler = shlex.split(os.environ.get("CC", "")) or [shutil.which("gcc") or "cc"]
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    options = [native, *FLAGS, *flags]
    recipe = [*map(Path.read_bytes, SOURCES), " ".join(options).encode(), _processor()]
    name = f"kernels-{blake3(b''.join(recipe)).hexdigest(12)}.so"
    file = cache_folder() / "kernels" / name
    if file.exists():
        return file
    if not shutil.which(compiler[0]):
        return None
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(file.parent, os.W_OK):
        file = Path(_temporary_folder().name) / name
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        sources = [str(source) for source in SOURCES if source.suffix == ".c"]
        command = [*compiler, *options, *sources, "-lm", "-o", f"{scratch}/{name}"]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
        os.replace(f"{scratch}/{name}", file)
    return file


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="mmbatch-")


def _processor() -> bytes:
    """Hosts that share a home folder may differ in their instructions."""
    with suppress(OSError), open("/proc/cpuinfo", "rb") as lines:
        for line in lines:
            if line.startswith((b"flags", b"Features")):
                return line
    return platform.node().encode()
