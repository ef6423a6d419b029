"""Runs jobs in forks of one warm process, and kills each fork at a chosen point.

Each line of input is a JSON job with `point`: the number of the risky moment at which to die.
Each line of output is the name of the moment at which it died, or "finished".
"""

import itertools
import json
import os
import signal
import sys

import transformers

import mmbatch
from mmbatch.jobs.output.folder import DiskOutput
from mmbatch.pipeline.stages.replica import Replica
from mmbatch.pipeline.store.store import Store

MOMENTS = {
    "rename": (os, "replace"),  # before it, a part is written but not yet visible
    "remove": (DiskOutput, "_remove"),
    "store": (Store, "_write"),  # inside a transaction
    "generate": (Replica, "generate"),
}


def run(job, kind, point):
    counter, (owner, name) = itertools.count(), MOMENTS[kind]
    action = getattr(owner, name)

    def maybe_die(moment):
        if next(counter) == point:
            print(moment, end="", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def risky(*args, **kwargs):
        detail = os.path.splitext(args[1])[1] if kind == "rename" else ""
        maybe_die(f"before {kind}{detail}")
        result = action(*args, **kwargs)
        maybe_die(f"after {kind}{detail}")
        return result

    setattr(owner, name, risky)
    mmbatch.run(job)
    print("finished", end="", flush=True)


if __name__ == "__main__":
    _ = (
        transformers.AutoProcessor,
        transformers.SmolVLMProcessor,
        transformers.SmolVLMVideoProcessor,
    )
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                run(**json.loads(line))
            except BaseException as error:
                print(f"failed: {error!r}", end="", flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(flush=True)
