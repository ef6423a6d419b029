"""The last stage: feeds handoffs to the engine, and turns what it generates into answers."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from mmbatch.models.errors import RowError
from mmbatch.models.families.base import Embeddings
from mmbatch.models.hardware import is_out_of_memory, return_freed_memory
from mmbatch.models.inputs.layout import ItemKey, Prompt
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.answers.passes import Passes
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.engine.transcriber import LateMiss
from mmbatch.pipeline.protocol import Generated, Handoffs
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.stages.pacing import Pacing

SLICE_SECONDS = 2.0
logger = logging.getLogger("mmbatch")


class RowFailure(Exception):
    """Raised by a step, of one request that it has dropped."""

    def __init__(self, name: bytes, cause: str) -> None:
        super().__init__(cause)
        self.name = name


class Stepper(Protocol):
    """The engine, or a counterpart of it."""

    is_smallest: bool
    prefill_tokens: int
    embeddings: ActiveEmbeddings

    @property
    def graph_steps(self) -> int: ...

    @property
    def is_full(self) -> bool: ...

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None: ...

    def step(self) -> list[Sequence]: ...

    def close(self) -> None: ...


EngineFactory = Callable[[int], Stepper]
"""Takes how often to halve the batch."""


class _OpenRequest(NamedTuple):
    passes: Passes
    embeddings: dict[ItemKey, Embeddings]  # the engine lets go of them after each pass


class GenerateStage:
    """Requests stay in the engine between calls, so a batch never drains at a parcel's end."""

    def __init__(
        self,
        make_engine: EngineFactory,
        embeddings_of: Callable[[ItemKey], Embeddings | None],
        answerers: Answerers,
        commit_seconds: float,
    ) -> None:
        """`commit_seconds` says how soon finished answers are wanted. It changes no step."""
        self._make_engine = make_engine
        self._embeddings_of = embeddings_of
        self._answerers = answerers
        self._halvings = 0
        self._engine = make_engine(self._halvings)
        self._open: dict[RequestHash, _OpenRequest] = {}  # oldest first
        self._arrived: deque[tuple[RequestHash, bytes]] = deque()  # and not yet given embeddings
        self._dropped: list[RequestHash] = []
        self._commit_seconds = commit_seconds
        self._pacing = Pacing()
        self._is_overdue = False  # when the batch was last seen not full

    @property
    def needs_pins(self) -> bool:
        """Whether some requests have yet to take their embeddings."""
        return bool(self._arrived)

    def reset(self, halvings: int) -> None:
        """Drop every request, and halve the batch at least this often."""
        self._arrived.clear()
        self._dropped = []
        if self._open or halvings > self._halvings:
            self._restart(max(halvings, self._halvings))

    def give_way(self) -> None:
        """Leave more memory to the encoder, unless that has been done already."""
        if not self._halvings:
            logger.warning("The encoder ran out of memory. Going on with half the batch.")
            self._dropped += self._open
            self._restart(1)

    def generate(self, handoffs: Handoffs, *, drain: bool) -> Generated:
        """Take `handoffs`, and step for a slice of time. `drain` says that no more will come."""
        started = time.perf_counter()
        result = Generated(returned=self._dropped)
        self._dropped = []
        self._arrived += handoffs.items()
        self._open_arrived(result)
        while self._should_step(drain):
            if not self._step(result):
                self._shrink(result)
            if not self._is_overdue:  # however long that step took, no row waited for others
                self._pacing.start_waiting()
            self._open_arrived(result)
            seconds = time.perf_counter() - started
            if seconds > SLICE_SECONDS or (result.answers and seconds > self._commit_seconds):
                break
        result.busy = self._should_step(drain)
        result.seconds = time.perf_counter() - started
        return result

    def _open_arrived(self, result: Generated) -> None:
        while self._arrived and not self._engine.embeddings.is_full:
            request, record = self._arrived.popleft()
            try:
                if not self._add(request, Handoff.from_bytes(record)):
                    result.missed.append(request)
            except RowError as error:
                result.answers[request] = Answer.failed("generate", str(error))

    def _step(self, result: Generated) -> bool:
        """False if memory ran out."""
        computed_before = self._engine.prefill_tokens
        graph_steps_before = self._engine.graph_steps
        started = time.perf_counter()
        try:
            ended = self._engine.step()
        except LateMiss as miss:
            del self._open[RequestHash(miss.name)]
            result.missed.append(RequestHash(miss.name))
            return True
        except RowFailure as failure:
            del self._open[RequestHash(failure.name)]
            result.answers[RequestHash(failure.name)] = Answer.failed("generate", str(failure))
            return True
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return False
            raise
        result.prefill_tokens += self._engine.prefill_tokens - computed_before
        result.steps += 1
        result.graph_steps += self._engine.graph_steps - graph_steps_before
        if self._engine.prefill_tokens == computed_before:
            self._pacing.note_decode_step(time.perf_counter() - started)
        for sequence in ended:
            self._pacing.note_answer(len(sequence.output))
            request = RequestHash(sequence.name)
            answer = self._open[request].passes.take(sequence)
            if answer is None:
                try:
                    self._begin_pass(request, self._open[request])
                    continue
                except RowError as error:
                    answer = Answer.failed("generate", f"with its reasoning, {error}")
            result.answers[request] = answer
            del self._open[request]
        return True

    def _shrink(self, result: Generated) -> None:
        """The failed step left its KV half written, so all requests start again."""
        requests = list(self._open)
        if self._engine.is_smallest:  # so the row was the cause, and not the batch
            cause = "out of memory, even alone in the smallest batch"
            result.answers[requests.pop(0)] = Answer.failed("generate", cause)
            halvings = 0
        else:
            logger.warning("Out of memory. Going on with half the batch.")
            halvings = self._halvings + 1
        result.returned += requests
        self._restart(halvings)

    def _restart(self, halvings: int) -> None:
        self._engine.close()
        del self._engine  # its KV cache must go before the next is sized
        return_freed_memory()
        self._engine = self._make_engine(halvings)
        self._halvings = halvings
        self._open = {}

    def _should_step(self, drain: bool) -> bool:
        """When too little arrives to fill a batch in time, the engine finishes all that it has."""
        if not self._open:
            self._is_overdue = False
            self._pacing.start_waiting()
            return False
        if self._engine.is_full or self._engine.embeddings.is_full:
            return True
        self._is_overdue = self._pacing.is_due
        return drain or self._is_overdue

    def _add(self, request: RequestHash, handoff: Handoff) -> bool:
        """False on a late miss."""
        embeddings: dict[ItemKey, Embeddings] = {}
        for key in handoff.prompt.item_keys:
            if key in self._engine.embeddings:
                embeddings[key] = self._engine.embeddings[key]
                continue
            found = self._embeddings_of(key)
            if found is None:
                return False
            embeddings[key] = found
        answerer = self._answerers(handoff.task, handoff.options)
        opened = _OpenRequest(Passes(answerer, handoff.prompt, handoff.seed), embeddings)
        self._begin_pass(request, opened)
        self._open[request] = opened
        return True

    def _begin_pass(self, request: RequestHash, opened: _OpenRequest) -> None:
        passes = opened.passes
        self._pacing.note_request(passes.rules.sampling.max_tokens)
        self._engine.add(request, passes.prompt, passes.seed, opened.embeddings, passes.rules)
