"""Chooses the number of replicas: by the cores, the size of the job, and the memory."""

import logging
import math
from pathlib import Path

from mmbatch.jobs.cluster.threads import chosen_threads, openmp_binds_threads
from mmbatch.jobs.cluster.workers import with_replicas
from mmbatch.jobs.spec.job import Job
from mmbatch.models.nn.files.layout import read_json, tensor_shapes, weight_files
from mmbatch.pipeline.host import limits
from mmbatch.pipeline.host.shares import replicas_for
from mmbatch.pipeline.host.topology import current_topology
from mmbatch.pipeline.protocol import Hardware, Setup

ITEMS_PER_REPLICA = 32  # fewer would not pay for loading it
ROWS_PER_REPLICA = 256
WORKING_BYTES = 1 << 30  # a replica's activations, and the embeddings of its open requests
WEIGHTS_PER_PACKED = 8  # 4 bits each, in an int32
logger = logging.getLogger("mmbatch")


def with_cpu_replicas(setup: Setup, job: Job, rows: int, items: int) -> Setup:
    """Sets `engine.replicas` to the number that a CPU would run, for this much work.

    The first replica needs it before it loads its weights, and only then is the device known.
    """
    chosen = job.engine.replicas
    if job.scheduler or setup.server or openmp_binds_threads():
        if chosen:
            logger.warning(
                "`engine.replicas` adds no replica with `scheduler` or `server`, or where OpenMP "
                "binds its threads (OMP_PROC_BIND and the like)."
            )
        replicas = 1
    elif chosen:
        replicas = min(chosen, rows)
    else:
        replicas = _default_replicas(setup, rows, items)
    return with_replicas(setup, max(replicas, 1))


def replicas_on(hardware: Hardware, setup: Setup, job: Job, rows: int) -> int:
    if hardware.device == "cpu":
        return setup.engine.replicas or 1
    return max(1, min(hardware.replicas, job.engine.replicas or rows, rows))


def _default_replicas(setup: Setup, rows: int, items: int) -> int:
    if chosen_threads():  # the user means that many in all
        return 1
    by_work = max(rows // ROWS_PER_REPLICA, items // ITEMS_PER_REPLICA)
    replicas = min(replicas_for(current_topology()), by_work)
    if replicas <= 1 or setup.checkpoint.engine_obstacle():  # its weights can't be counted
        return 1
    # The other half is for decode workers and the store's pages.
    return min(replicas, limits.free_memory() // 2 // replica_bytes(setup))


def replica_bytes(setup: Setup) -> int:
    """An estimate, from the files' headers. int8 is made from floats, so it counts as those."""
    folder = setup.checkpoint.folder
    weights = 0
    for file in weight_files(folder):
        for name, shape in tensor_shapes(file).items():
            weights += math.prod(shape) * (WEIGHTS_PER_PACKED if name.endswith("_packed") else 1)
    kv_values = _kv_values(folder, setup.engine.kv_tokens) or weights
    return (weights + kv_values) * _float_bytes(setup.precision) + WORKING_BYTES


def _kv_values(folder: Path, tokens: int | None) -> int | None:
    """A whole context, so that no prompt fails for the sake of more replicas.

    None for a configuration that lacks the usual keys, such as Whisper's.
    """
    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    try:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        width = (config.get("num_key_value_heads") or heads) * head_size
        tokens = tokens or config["max_position_embeddings"]
        return int(2 * config["num_hidden_layers"] * width * tokens)
    except (KeyError, TypeError):
        return None


def _float_bytes(precision: str) -> int:
    if precision == "float32":
        return 4
    # As `choose_placement` does, but the driver has no torch to ask.
    has_bfloat16 = "bf16" in limits.read_text(limits.ROOT / "proc/cpuinfo")
    return 2 if has_bfloat16 or precision in ("bfloat16", "float16") else 4
