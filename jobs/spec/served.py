"""What a job can't ask of a server, which has chosen its own weights and hardware."""

import logging

from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError

SERVERS_OWN = {
    "revision": "Choose it where you start the server.",
    "adapter": "Have the server load it, and give the server's name for it as `model`.",
    "precision": "Choose it where you start the server.",
    "device": "Choose it where you start the server.",
    "engine": "Size the server's caches where you start it.",
}
SENT_WITH_SPEECH = {"temperature", "stop"}
logger = logging.getLogger("mmbatch")


def check_served(job: Job) -> None:
    """For a job that uses a server."""
    assert job.server
    for key, cure in SERVERS_OWN.items():
        if getattr(job, key) != Job.model_fields[key].default:
            raise JobError(f"`{key}` has no effect with `server`, so remove it. {cure}")
    if job.server.transcribes(job.model):
        _check_speech(job)
    elif job.processor:
        logger.warning(
            "`processor` goes to the server as `mm_processor_kwargs`. It may refuse or ignore "
            "that, so it is safer to set it where you start the server."
        )


def refuse_served(job: Job, command: str, reason: str) -> None:
    """For a command that needs the model's files."""
    if job.used_server:
        raise JobError(f"`mmbatch {command}` can't work with `server`: {reason}")


def _check_speech(job: Job) -> None:
    keys = {"processor"} if job.processor else set()
    for task in job.all_tasks.values():
        keys |= task.answering.model_dump(exclude_defaults=True).keys() - SENT_WITH_SPEECH
    if keys:
        names = ", ".join(f"`{key}`" for key in sorted(keys))
        logger.warning(
            "A server's transcriptions route does not take %s, so it is not sent.", names
        )
