"""The engine's counterpart for speech models, which share no prefix: batches of windows."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.families.whisper.family import STEADY, is_stored_by_window
from mmbatch.models.families.whisper.language import language_code, language_votes, settled_language
from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import ItemKey, Prompt
from mmbatch.models.inputs.processed import WINDOW_TIMES
from mmbatch.models.nn.whisper.decoder import SpeechDecoder, lacks_language
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.attempts import Attempts
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.engine.speech_graphs import SpeechGraphs, suits_graphs
from mmbatch.pipeline.engine.timestamps import Timed, Timestamps
from mmbatch.pipeline.settings import EngineSettings

NO_SPEECH = 0.6  # a steady window is silent if the model gives "no speech" more than this
VOTERS = 8  # windows whose language is guessed at once; fixed, so that no batch size changes it


class Encodings(Protocol):
    """The encoder's output for each window of a recording."""

    def read(self, number: int) -> Tensor | None:
        """None if it is lost."""

    def close(self) -> None: ...


class LateMiss(Exception):
    """A request's encodings were lost while it was open. It has left the transcriber."""

    def __init__(self, name: bytes) -> None:
        self.name = name


class _HeldEncodings(NamedTuple):
    windows: Tensor

    def read(self, number: int) -> Tensor:
        return self.windows[number]

    def close(self) -> None:
        """They go with their recording."""


@dataclass(eq=False)
class _Recording:
    whole: Sequence
    windows: list[Sequence]
    attempts: list[Attempts]  # for each window
    steady: list[bool]
    encodings: Encodings
    glossary: list[int]
    start_tokens: list[int]
    times: list[list[float]] | None  # for timestamps, each window's start and end

    def encoded(self, number: int) -> Tensor:
        encoded = self.encodings.read(number)
        if encoded is None:
            raise LateMiss(self.whole.name)
        return encoded

    def joined(self) -> Sequence:
        """`whole`, with the tokens of all windows."""
        whole = self.whole
        whole.is_joined = True
        whole.output = []
        whole.finish_reason = "stop"
        for window in self.windows:
            whole.output += window.output
            if whole.logprobs is not None and window.logprobs and window.output:
                whole.logprobs += window.logprobs
        reasons = {window.finish_reason for window in self.windows}
        if "repetition" in reasons:
            whole.finish_reason = "repetition"
        elif "length" in reasons:
            whole.finish_reason = "length"
        return whole


class _Window(NamedTuple):
    recording: _Recording
    number: int


class Transcriber:
    """Windows of all recordings share batches. `max_tokens` holds for each window.

    A batch runs to its end before the next begins. Recordings end in the order they were added.
    """

    def __init__(
        self,
        decoder: SpeechDecoder,
        settings: EngineSettings,
        sampler: Sampler,
        open_stored: Callable[[ItemKey], Encodings],
        halvings: int = 0,
    ) -> None:
        """`open_stored` gives the encodings of a recording that is stored by window."""
        self._decoder = decoder
        self._open_stored = open_stored
        self._sampler = sampler
        self._timestamps = Timestamps(decoder.generation)
        default_size = 32 if decoder.placement.device.type == "cpu" else 64
        full_size = settings.max_sequences or default_size
        self._batch_size = max(1, full_size >> halvings)
        self.is_smallest = self._batch_size == 1
        self._steps: SpeechDecoder | SpeechGraphs = decoder
        if suits_graphs(decoder.placement):
            self._steps = SpeechGraphs(decoder, self._batch_size)
        self._recordings: deque[_Recording] = deque()
        self._waiting: deque[_Window] = deque()
        self._batch: list[_Window] = []
        self._running: list[Sequence] = []
        self._lengths: dict[Sequence, float] = {}  # of the batch's windows, for timestamps
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()

    @property
    def graph_steps(self) -> int:
        return self._steps.replays if isinstance(self._steps, SpeechGraphs) else 0

    @property
    def is_full(self) -> bool:
        if self._running:
            return True
        return max(len(self._waiting), len(self._recordings)) >= self._batch_size

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None:
        rules = rules or Rules(self._sampler.settings)
        key = prompt.attended[0]
        tensors = embeddings[key]
        steady = tensors[STEADY].tolist()
        room = self._decoder.context_tokens - len(prompt.token_ids)
        windows = [
            Sequence.under(rules, name, prompt, None, room, seed + number.to_bytes(4))
            for number in range(len(steady))
        ]
        whole_prompt = Prompt(prompt.token_ids * len(windows))
        whole = Sequence.under(rules, name, whole_prompt, None, room, b"")
        encodings: Encodings = _HeldEncodings(tensors[EMBEDDINGS])
        if is_stored_by_window(tensors):
            encodings = self._open_stored(key)
        attempts = [Attempts(rules, window.seed) for window in windows]
        start = prompt.token_ids.index(self._decoder.generation.decoder_start_token_id)
        glossary, start_tokens = prompt.token_ids[:start], prompt.token_ids[start:]
        times = tensors[WINDOW_TIMES].tolist() if WINDOW_TIMES in tensors else None
        recording = _Recording(
            whole, windows, attempts, steady, encodings, glossary, start_tokens, times
        )
        self._recordings.append(recording)
        self._waiting.extend(_Window(recording, number) for number in range(len(windows)))

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """One token for each window of the batch. Returns the recordings that are complete."""
        if self._running:
            self._continue_batch()
        elif self._waiting:
            try:
                self._begin_batch()
            except LateMiss as miss:
                self._drop(miss.name)
                raise
        self._retry_loops()
        if _have_ended(self._running):
            self._batch = []
            self._running = []
        ended = []
        while self._recordings and _have_ended(self._recordings[0].windows):
            recording = self._recordings.popleft()
            recording.encodings.close()
            ended.append(recording.joined())
            ended[-1].timed = self._timed(recording)
        return ended

    def close(self) -> None:
        while self._recordings:
            self._recordings.popleft().encodings.close()

    def _timed(self, recording: _Recording) -> Timed | None:
        if recording.times is None:
            return None
        segments = []
        for window, (start, end) in zip(recording.windows, recording.times, strict=True):
            segments += self._timestamps.segments(window.output, start, end)
        return Timed(segments, language_code(recording.start_tokens, self._decoder.generation))

    def _retry_loops(self) -> None:
        """Only the window that looped is transcribed again, in the next batch."""
        for recording, number in self._batch:
            window = recording.windows[number]
            if window.finish_reason != "repetition":
                continue
            attempts = recording.attempts[number]
            settled = attempts.settle(window)
            if settled is None:
                self._waiting.appendleft(_Window(recording, number))
            recording.windows[number] = settled or Sequence.under(
                attempts.rules, window.name, window.prompt, None, window.max_tokens, attempts.seed
            )

    def _drop(self, name: bytes) -> None:
        dropped = next(one for one in self._recordings if one.whole.name == name)
        dropped.encodings.close()
        self._recordings.remove(dropped)
        self._waiting = deque(one for one in self._waiting if one.recording is not dropped)

    def _begin_batch(self) -> None:
        batch = list(islice(self._waiting, self._batch_size))
        for recording, _ in batch:
            needs_language = len(recording.windows) > 1 or recording.times is not None
            if needs_language and lacks_language(recording.start_tokens):
                recording.start_tokens[1] = self._language_of(recording)
        encoded = self._stacked([recording.encoded(number) for recording, number in batch])
        for _ in batch:  # only now, since a late miss leaves the others waiting
            self._waiting.popleft()
        self._batch = batch
        self._running = [recording.windows[number] for recording, number in batch]
        start_tokens = [recording.start_tokens for recording, _ in batch]
        self._lengths = {}
        for recording, number in batch:
            if recording.times:
                start, end = recording.times[number]
                self._lengths[recording.windows[number]] = end - start
        glossary = batch[0].recording.glossary  # the job's, so the same for all
        logits, no_speech = self._steps.begin(encoded, start_tokens, glossary)
        self.prefill_tokens += sum(map(len, start_tokens)) + len(glossary) * len(batch)
        self._sample(logits)
        for (recording, number), probability in zip(batch, no_speech, strict=True):
            # The probability alone would drop short words, to which small models give up to 0.8.
            if recording.steady[number] and probability > NO_SPEECH:
                recording.windows[number].output = []
                recording.windows[number].finish_reason = "stop"

    def _language_of(self, recording: _Recording) -> int:
        """All windows vote, but those of hiss or hum only if there is no other."""
        voters = [number for number, is_steady in enumerate(recording.steady) if not is_steady]
        voters = voters or list(range(len(recording.windows)))
        generation = self._decoder.generation
        votes = []
        for start in range(0, len(voters), VOTERS):
            encoded = self._stacked(list(map(recording.encoded, voters[start : start + VOTERS])))
            votes.append(language_votes(self._decoder.opening_logits(encoded), generation))
        return settled_language(votes, generation)

    def _stacked(self, encodings: list[Tensor]) -> Tensor:
        """On the device, which copies faster than the host does."""
        return torch.stack([to_device(one, self._decoder.placement.device) for one in encodings])

    def _continue_batch(self) -> None:
        kept = _open_rows(self._running)
        self._running = [self._running[row] for row in kept]
        last_tokens = [sequence.output[-1] for sequence in self._running]
        self._sample(self._steps.advance(kept, last_tokens))

    def _sample(self, logits: Tensor) -> None:
        if self._lengths:
            outputs = [window.output for window in self._running]
            lengths = [self._lengths[window] for window in self._running]
            logits = self._timestamps.constrain(logits, outputs, lengths)
        tokens = self._sampler(logits, self._running)
        for sequence, token in zip(self._running, tokens, strict=True):
            sequence.append(token, self._sampler.end_tokens)


def _open_rows(sequences: list[Sequence]) -> list[int]:
    """The last rows take the places of those that have ended, so that no other has to move."""
    rows = list(range(len(sequences)))
    for row in reversed(range(len(sequences))):
        if sequences[row].finish_reason:
            rows[row] = rows[-1]
            rows.pop()
    return rows


def _have_ended(sequences: list[Sequence]) -> bool:
    return all(sequence.finish_reason for sequence in sequences)
