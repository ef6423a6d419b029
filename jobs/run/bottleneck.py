"""Which stage held a run back, and what its user can change."""

from typing import Any

from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import INLINE, Job

ADVICE = {
    "startup": "Each run loads the model anew, so give one run more rows.",
    "scan": "The model waited for the scan. Put the input on a faster disk, or nearer.",
    "encode": "Lower `image.max_pixels` or `video.max_frames`, or use a smaller model.",
    "generate": "Shorten the prompts, lower `max_tokens`, or use a smaller model.",
    "commit": "Put `output` on a faster disk, or `keep` fewer columns.",
}
BUSY_DECODERS = 0.5  # the share of their time at work, above which more of them would help


def bottleneck(stats: RunStats, job: Job, decode_workers: int) -> dict[str, Any]:
    """For the report."""
    seconds = _seconds_by_stage(stats)
    stage = max(seconds, key=lambda name: seconds[name])
    return {
        "stage": stage,
        "share": round(seconds[stage] / sum(seconds.values()), 3),
        "advice": _advice(stage, stats, job, decode_workers),
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
    }


def _seconds_by_stage(stats: RunStats) -> dict[str, float]:
    """Stages overlap, so each second of the run goes to the one that the run was waiting for.

    While parcels flow, that is what the replicas did: encode, generate, or wait for a parcel.
    """
    at_work = stats.seconds
    startup = at_work["startup"]
    first_wait = min(stats.scan_waited, at_work["scan"], startup)
    later_waits = stats.scan_waited - first_wait
    feeding = max(0.0, _feeding_seconds(stats) - later_waits)
    working = at_work["encode"] + at_work["generate"]
    fed = max(stats.fed_seconds, working)
    per_replica = feeding / fed if fed else 0.0
    return {
        "startup": startup - first_wait,
        "scan": stats.scan_waited,
        "decode": (fed - working) * per_replica,
        "encode": at_work["encode"] * per_replica,
        "generate": at_work["generate"] * per_replica,
        "commit": max(0.0, stats.elapsed - startup - later_waits - feeding),
    }


def _feeding_seconds(stats: RunStats) -> float:
    return stats.feeding.ended - stats.feeding.started if stats.feeding else 0.0


def _advice(stage: str, stats: RunStats, job: Job, decode_workers: int) -> str:
    if stage == "decode":
        return _decode_advice(stats, job, decode_workers)
    if stage == "startup" and not stats.feeding:
        return "No row needed the model, so there is nothing to change."
    if job.used_server and stage == "startup":
        return "Each run starts its workers anew, so give one run more rows."
    if job.used_server and stage == "generate":
        return "Raise `server.connections` if the server has room, or add servers."
    if stage == "encode" and stats.store_seconds > stats.seconds["encode"] / 2:
        return "The encoder waited for the store. Put `store` on a faster disk."
    return ADVICE[stage]


def _decode_advice(stats: RunStats, job: Job, decode_workers: int) -> str:
    if job.scheduler == INLINE:
        return "Leave out `scheduler: inline`, so that media is decoded while the model works."
    if stats.seconds["decode"] < BUSY_DECODERS * decode_workers * _feeding_seconds(stats):
        return (
            "The decode workers had time to spare, so the model waited for parcels on their way. "
            "Lower `image.max_pixels`, or put the media where the workers can read it."
        )
    if job.scheduler:
        return 'Add Dask workers with --resources "decode=1".'
    if job.decode_workers:
        return "Raise `decode_workers`, or leave it out."
    if stats.hardware and stats.hardware.device == "cpu":
        return f"Set `decode_workers` above {decode_workers}, or use smaller files."
    return "Give the run more cores and memory for decode workers, or use smaller files."
