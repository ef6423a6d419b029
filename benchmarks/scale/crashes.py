"""Seeded crashes at the output's file operations. This part alone runs the output's own classes."""

import json

from benchmarks.scale.bench import Bench
from benchmarks.scale.processes import ROOT, Host

CRASHES_EACH = 500
PROGRAM = f"""
import json, sys
sys.path.append({str(ROOT)!r})
from tests.support.crashes import check_crashes
print(json.dumps(check_crashes(sys.argv[1], int(sys.argv[2]), seed=int(sys.argv[3]))))
"""


def crashes(bench: Bench) -> None:
    """A row that is lost or doubled fails the program, and so the part."""
    wanted = bench.scaled(CRASHES_EACH)
    roots = {"on a disk": bench.new_folder(), "in an object store in memory": "memory://crashes"}
    for seed, (place, root) in enumerate(roots.items()):
        with Host(bench.folder, instant=False) as host:
            printed = host.python("-c", PROGRAM, root, wanted, seed).finish().printed
        counts = json.loads(printed.splitlines()[-1])
        bench.verdict(
            f"{counts['crashes']:,} seeded crashes {place}, {counts['crashes_in_merges']:,} of "
            "them in merges: no row lost or doubled",
            f"none in {wanted:,}, with some in merges",
            counts["crashes"] == wanted and counts["crashes_in_merges"] > 0,
        )
