"""The job's `server`: where an OpenAI-compatible server is, and how to reach it."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, field_validator, model_validator

from mmbatch.pipeline.settings import Settings

MOST_CONNECTIONS = 1000  # the size of the client's pool
_SPEECH_MODEL = re.compile("whisper|transcribe", re.IGNORECASE)


class ServerSettings(Settings):
    url: list[str] = Field(min_length=1, repr=False)  # a URL may hold a password
    api_key_env: str | None = None
    connections: int = Field(default=32, gt=0, le=MOST_CONNECTIONS)  # for each URL
    video: Literal["url", "frames"] = "url"
    route: Literal["auto", "chat", "transcriptions"] = "auto"
    request_seconds: PositiveFloat = 600.0
    outage_seconds: PositiveFloat = 120.0

    @model_validator(mode="before")
    @classmethod
    def _from_urls_alone(cls, server: Any) -> Any:
        return {"url": server} if isinstance(server, str | list | tuple) else server

    @field_validator("url", mode="before")
    @classmethod
    def _one_url_as_list(cls, url: Any) -> Any:
        return [url] if isinstance(url, str) else url

    @field_validator("url")
    @classmethod
    def _are_base_urls(cls, urls: list[str]) -> list[str]:
        urls = [url.strip() for url in urls]
        if not all(map(_is_http, urls)):
            raise ValueError("give a base URL, such as http://localhost:8000/v1")
        return list(dict.fromkeys(urls))

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not name.isidentifier():
            raise ValueError("give the name of an environment variable, and not the key")
        return name

    def transcribes(self, model: str) -> bool:
        if self.route == "auto":
            return bool(_SPEECH_MODEL.search(model.rstrip("/").rpartition("/")[2]))
        return self.route == "transcriptions"


def base_url(url: str) -> str:
    """Without its user, password and query, so that it can be shown."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message may quote a password
        return False
    is_one_url = url.isprintable() and not re.search(r"\s|,https?://", url)
    return parts.scheme in ("http", "https") and has_host and is_one_url
