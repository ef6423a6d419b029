"""With this folder on PYTHONPATH, workers build the stages of `instant_stages.py`.

Python imports a module of this name at its start. So this also reaches the workers of the local
cluster, and those of ea2282d.
"""

import sys
from importlib.machinery import PathFinder


def make_preparer(setup, number):
    from instant_stages import InstantPreparer

    return InstantPreparer(setup)


def make_backend(setup, number, gpu):
    from instant_stages import InstantBackend

    return InstantBackend()


def build_stage(setup, member):
    if member.role == "decode":
        return make_preparer(setup, member.number)
    return make_backend(setup, member.number, 0)


def leave_threads(*count):
    """Setting them would import torch."""


def uses_gpu(device):
    """Asking would import torch."""
    return False


REPLACEMENTS = {
    "mmbatch.pipeline.backends": {"make_preparer": make_preparer, "make_backend": make_backend},
    "mmbatch.jobs.cluster.threads": {
        "set_threads": leave_threads,
        "keep_threads_within_quota": leave_threads,
    },
    "mmbatch.jobs.cluster.on_worker": {"_uses_gpu": uses_gpu},
    "mmbatch.jobs.workers": {"build_stage": build_stage},  # in ea2282d
}


class ReplacingFinder:
    """Replaces a module's functions as soon as it is imported."""

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in REPLACEMENTS else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            for function, replacement in REPLACEMENTS[name].items():
                if not hasattr(module, function):
                    raise ImportError(f"{name} has no {function} for the benchmark to replace")
                setattr(module, function, replacement)

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, ReplacingFinder())
