"""Counts the bytes that a command moves, from strace's list of its system calls."""

import re
import shutil
import sys
from collections import Counter
from pathlib import Path

from benchmarks.scale.processes import ROOT

CALLS = "read,readv,pread64,preadv,write,writev,pwrite64,pwritev,recvfrom,recvmsg,sendto,sendmsg"
MAPPING = re.compile(r"mmap\(\w+, (\d+), .*, \d+<(.*)>")
TRANSFER = re.compile(r"\w+\(\d+<(.*?)>.* = (\d+)$")
PROGRAMS = (sys.prefix, sys.base_prefix, str(ROOT), "/usr/", "/lib", "/etc/", "/proc/", "/sys/")


def tracing(folder: Path) -> list[object]:
    """The prefix of a command. Each of its threads and children gets a list in that folder."""
    if not shutil.which("strace"):
        raise SystemExit("This part needs strace.")
    flags = ["-ff", "--seccomp-bpf", "--decode-fds=path", "--string-limit=0", "--quiet=all"]
    return ["strace", *flags, f"--trace={CALLS},mmap", "--output", folder / "calls"]


def traced_bytes(folder: Path) -> Counter[str]:
    """By the path of the file, or the name of the socket or pipe. A mapping counts as a read.

    Programs are left out, since the modules that are imported vary from run to run.
    """
    moved: Counter[str] = Counter()
    for file in folder.iterdir():
        with file.open(errors="replace") as lines:
            for line in lines:
                if mapping := MAPPING.match(line):
                    moved[mapping[2]] += int(mapping[1])
                elif transfer := TRANSFER.match(line):
                    moved[transfer[1]] += int(transfer[2])
    own = str(folder.parent)
    for name in list(moved):
        if name.startswith(PROGRAMS) and not name.startswith(own):
            del moved[name]
    return moved
