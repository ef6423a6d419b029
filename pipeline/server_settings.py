"""The job's `server`: where an OpenAI-compatible server is, and how to reach it."""

from mmbatch.pipeline.settings import Settings


class ServerSettings(Settings):
    url: list[str]
