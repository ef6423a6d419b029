"""A request on its way to the server."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from mmbatch.pipeline.answers.line_settings import LineSettings
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer, Item, Request, packed_details, segment_record
from mmbatch.pipeline.server.answers import ReplyReader, cut_at_loop
from mmbatch.pipeline.server.bodies import answer_keys, messages_of
from mmbatch.pipeline.server.client import Client
from mmbatch.pipeline.server.media import Upload
from mmbatch.pipeline.server.replies import ChatReply, Transcript
from mmbatch.pipeline.settings import RETRY_RISES, AudioSettings

SHARED_TEXT = 1024  # characters; a shorter prefix is cheap to compute at every URL


@dataclass(eq=False)
class Call:
    request: Request
    uploads: dict[Item, list[Upload]]
    reader: ReplyReader
    processor: dict[str, Any]
    speech: AudioSettings | None  # None for a chat
    failures: int = 0  # that may have been this row's doing
    strikes: int = 0  # failures just after the server had answered a probe
    prefill_tokens: int = 0
    _transcripts: list[Transcript] = field(default_factory=list)  # a retry goes on from there

    async def answer(self, client: Client) -> Answer:
        if self.speech:
            return await self._transcribe(client, self.speech)
        settings = self.reader.settings
        reply = await self._ask(client, settings, self.request.seed)
        if settings.loops == "keep" or not cut_at_loop(reply):
            return self.reader.answer(reply)
        if settings.loops == "retry":
            for rise in RETRY_RISES:
                hotter = settings.model_copy(update={"temperature": settings.temperature + rise})
                retried = await self._ask(client, hotter, hash_fields(self.request.hash, str(rise)))
                if not cut_at_loop(retried):
                    return self.reader.answer(retried)
        return self.reader.answer(reply)

    async def _ask(self, client: Client, settings: LineSettings, seed: bytes) -> ChatReply:
        body = answer_keys(settings, seed)
        body["messages"] = messages_of(self.request, self.uploads)
        if self.processor:
            body["mm_processor_kwargs"] = self.processor
        reply = await client.chat(body)
        if reply.usage:
            self.prefill_tokens = reply.usage.prefill_tokens
        return reply

    async def _transcribe(self, client: Client, speech: AudioSettings) -> Answer:
        (windows,) = self.uploads.values()
        for window in windows[len(self._transcripts) :]:
            transcript = await client.transcribe(window, speech, self.reader.settings.temperature)
            self._transcripts.append(transcript)
        text = " ".join(filter(None, [one.text.strip() for one in self._transcripts]))
        answer = Answer(self.reader.up_to_stop(text), "stop", 0, 0)
        return _with_times(answer, windows, self._transcripts) if speech.timestamps else answer


def _with_times(answer: Answer, windows: list[Upload], transcripts: list[Transcript]) -> Answer:
    """Its language is the one in which most of the text is."""
    segments = []
    languages: Counter[str | None] = Counter()
    for window, transcript in zip(windows, transcripts, strict=True):
        if transcript.text.strip() and not transcript.segments:
            return Answer.failed("generate", "the server gives no timestamps in `verbose_json`")
        languages[transcript.language] += len(transcript.text)
        start = window.seconds or 0.0
        for one in transcript.segments or []:
            if one.text.strip():
                segments.append(segment_record(start + one.start, start + one.end, one.text))
    language = max(languages, key=languages.__getitem__, default=None)
    return answer._replace(details=packed_details(segments=segments, language=language))


def prefix_of(request: Request) -> bytes:
    """Equal for requests that start alike: up to their first item, or for a long stretch of text.

    A system prompt alone makes no prefix, since every URL soon has it.
    """
    fields: list[str | bytes] = []
    wanted = SHARED_TEXT
    has_media = bool(request.media())
    for message in request.messages:
        for part in message.parts:
            if not isinstance(part, str):
                return hash_fields(*fields, part.item.identity)
            if has_media or message.role == "system":
                fields.append(part)
                continue
            fields.append(part[:wanted])
            wanted -= len(part)
            if wanted <= 0:
                return hash_fields(*fields)
    return request.hash
