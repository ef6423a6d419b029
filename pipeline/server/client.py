"""One URL of the server, through OpenAI's client. It sorts every failure by what can be done."""

import math
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import openai
from pydantic import BaseModel

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.inputs.processed import AUDIO_RATE
from mmbatch.pipeline.protocol import Server
from mmbatch.pipeline.server.bodies import Body
from mmbatch.pipeline.server.credentials import Secrets, api_key, basic_login, is_openai_url
from mmbatch.pipeline.server.media import Upload, wav_upload
from mmbatch.pipeline.server.replies import ChatReply, Transcript
from mmbatch.pipeline.server_settings import base_url
from mmbatch.pipeline.settings import AudioSettings

CONNECT_SECONDS = 10.0
LONGEST_MESSAGE = 400
Reply = TypeVar("Reply", bound=BaseModel)


class Rejected(RowError):
    """The server won't take this request, however often it is sent."""


class Denied(Exception):
    """The key, the model's name or the URL is wrong. With a 403 or a 404, it may be the row."""

    def __init__(self, words: str, status: int) -> None:
        super().__init__(words)
        self.status = status


class Unavailable(Exception):
    """The request may succeed later, or at another URL."""

    def __init__(self, words: str, status: int | None = None, wait: float = 0.0) -> None:
        """Without a `status`, there was no reply. `wait` is the pause that the server asks for."""
        super().__init__(words)
        self.status = status
        self.wait = wait


class TimedOut(Unavailable):
    pass


class Client:
    """No error that it raises holds a secret."""

    def __init__(self, url: str, server: Server, secrets: Secrets) -> None:
        self.name = base_url(url)
        self._server = server
        self._secrets = secrets
        self._gives_logprobs = True
        key = api_key(server.settings, url)
        login = basic_login(url)
        self.has_key = bool(key or login)
        self._headers: dict[str, Any] = {"Authorization": openai.omit}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        elif login:
            self._headers["Authorization"] = f"Basic {login}"
        if not is_openai_url(url):  # the client takes these from the environment
            self._headers |= {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        self._client = openai.AsyncOpenAI(
            base_url=self.name,
            api_key=key or "none",  # or it would take OPENAI_API_KEY
            default_query=dict(parse_qsl(urlsplit(url).query, keep_blank_values=True)),
            timeout=openai.Timeout(server.settings.request_seconds, connect=CONNECT_SECONDS),
            max_retries=0,
        )

    async def chat(self, body: Body) -> ChatReply:
        """Logprobs are asked for until the server refuses them."""
        body = {"model": self._server.model, **body}
        if urlsplit(self.name).hostname == "api.openai.com":  # its newer models take no other
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self._gives_logprobs and "logprobs" in body:
            try:
                return await self._post_chat(body)
            except (Rejected, Denied) as error:
                if "logprobs" not in str(error).lower():
                    raise
        asks_logprobs = body.pop("logprobs", False)
        body.pop("top_logprobs", None)
        reply = await self._post_chat(body)
        if asks_logprobs:
            self._gives_logprobs = False
        return reply

    async def transcribe(
        self, upload: Upload, audio: AudioSettings, temperature: float
    ) -> Transcript:
        body: Body = {"model": self._server.model, "temperature": temperature}
        if audio.language:
            body["language"] = audio.language
        if audio.prompt:
            body["prompt"] = audio.prompt
        if audio.timestamps:
            body["response_format"] = "verbose_json"
        route = "translations" if audio.task == "translate" else "transcriptions"
        sending = self._client.post(
            f"/audio/{route}",
            cast_to=object,
            body=body,
            files=[("file", ("audio.wav", upload.data, upload.mime_type))],
            options={"headers": self._headers | {"Content-Type": "multipart/form-data"}},
        )
        return self._parsed(Transcript, await self._awaited(sending))

    async def probe(self) -> None:
        """The smallest request, which tells a row's fault from the server's."""
        if self._server.transcribes:
            silence = wav_upload(np.zeros(AUDIO_RATE, np.float32))
            await self.transcribe(silence, AudioSettings(), 0.0)
        else:
            await self.chat({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})

    async def check(self) -> None:
        """Raises `Denied` for a wrong key or name, and `Unavailable` if nothing is there.

        The list of models only raises a doubt: a key may be barred from it, and a name missing.
        """
        sending = self._client.get(
            "/models",
            cast_to=object,
            options={"headers": self._headers, "timeout": CONNECT_SECONDS},
        )
        try:
            listed: Any = await self._awaited(sending)
            is_in_doubt = self._server.model not in [model["id"] for model in listed["data"]]
        except Denied as denial:
            is_in_doubt = denial.status in (401, 403)
        except Unavailable as fault:
            if fault.status is None and not isinstance(fault, TimedOut):
                raise
            return
        except (Rejected, LookupError, TypeError):  # it has no such list
            return
        if not is_in_doubt:
            return
        try:
            with suppress(Unavailable):
                await self.probe()
        except Rejected as rejection:
            if self._server.model in str(rejection):  # some servers answer a wrong name with 400
                raise Denied(str(rejection), 404) from None

    async def close(self) -> None:
        await self._client.close()

    def shown(self, words: str) -> str:
        """On one short line. Secrets go first, so that no cut leaves a part of one."""
        words = " ".join(self._secrets.hidden_in(words).split())
        if len(words) > LONGEST_MESSAGE:
            words = words[:LONGEST_MESSAGE] + "…"
        return "".join(character if character.isprintable() else "?" for character in words)

    async def _post_chat(self, body: Body) -> ChatReply:
        # Not `chat.completions.create`, which walks through every body to check its types.
        sending = self._client.post(
            "/chat/completions", cast_to=object, body=body, options={"headers": self._headers}
        )
        return self._parsed(ChatReply, await self._awaited(sending))

    async def _awaited(self, sending: Awaitable[object]) -> object:
        try:
            return await sending
        except openai.APIStatusError as error:
            raise self._fault_of(error) from None
        except openai.APITimeoutError as error:
            if "Connect" in type(error.__cause__).__name__:
                raise Unavailable(f"no connection in {CONNECT_SECONDS:g} s") from None
            seconds = self._server.settings.request_seconds
            raise TimedOut(f"no reply in server.request_seconds ({seconds:g})") from None
        except openai.APIConnectionError as error:
            raise Unavailable(self.shown(cause_of(error.__cause__ or error))) from None
        except ValueError as error:
            raise Unavailable(self.shown(f"a reply that is not JSON ({error})"), 200) from None

    def _parsed(self, form: type[Reply], reply: object) -> Reply:
        try:
            return form.model_validate(reply)
        except ValueError:
            raise Unavailable(self.shown(f"a reply that is no answer: {reply}"), 200) from None

    def _fault_of(self, error: openai.APIStatusError) -> Exception:
        status = error.status_code
        words = self.shown(f"HTTP {status}: {_words_in(error.body)}")
        if status in (401, 402, 403, 404, 405) or error.code == "insufficient_quota":
            return Denied(words, status)
        if status >= 500 or status in (408, 409, 429):
            return Unavailable(words, status, _seconds(error.response.headers.get("retry-after")))
        return Rejected(words)


def _words_in(body: object) -> str:
    if isinstance(body, dict):
        for name in ("message", "detail", "error"):
            if body.get(name):
                return _words_in(body[name])
    return str(body or "no reason given")


def _seconds(retry_after: str | None) -> float:
    """Zero for a date, which leaves the usual pause."""
    try:
        seconds = float(retry_after or 0)
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0
