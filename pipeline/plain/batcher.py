"""The engine's counterpart: static batches of prompts that are about equally long."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from mmbatch.models.errors import cause_of
from mmbatch.models.families.base import Embeddings
from mmbatch.models.families.plain import PlainFamily
from mmbatch.models.hardware import is_out_of_memory
from mmbatch.models.inputs.layout import ItemKey, Prompt, check_fits
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.choice_tree import ChoiceTree
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.plain.choices import score_tree
from mmbatch.pipeline.plain.rows import Row
from mmbatch.pipeline.plain.runner import Runner
from mmbatch.pipeline.settings import EngineSettings
from mmbatch.pipeline.stages.generate import RowFailure

BATCHES_WAITING = 4  # among whose rows those of one length are found
WAITING_BYTES = 512 << 20
MOST_PADDING = 0.25  # of a batch's longest prompt, beyond a few tokens
FREE_PADDING = 16


@dataclass(eq=False)
class _Request:
    name: bytes
    prompt: Prompt
    seed: bytes
    rules: Rules
    row: Row
    room: int  # that the context leaves for its answer

    @property
    def steps(self) -> int:
        """The most tokens that may follow its prompt."""
        if self.rules.choices:
            return self.rules.choices.depth - 1
        return min(self.rules.sampling.max_tokens, self.room)


class _AnswerOnly(Sequence):
    """Of an encoder-decoder model, whose penalties leave the prompt's tokens alone."""

    start_token = 0

    def seen_before_answer(self) -> set[int]:
        return {self.start_token}


class Batcher:
    """The oldest request is always in the next batch. A batch that fails is tried in halves."""

    def __init__(
        self,
        family: PlainFamily,
        runner: Runner,
        settings: EngineSettings,
        sampler: Sampler,
        halvings: int,
    ) -> None:
        rows, tokens = (16, 8192) if runner.model.device.type == "cpu" else (128, 65536)
        self._most_rows = max(1, (settings.max_sequences or rows) >> halvings)
        self._most_tokens = (settings.batch_tokens or tokens) >> halvings
        self.is_smallest = self._most_rows == 1
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()
        self._family = family
        self._context = family.context_tokens
        self._runner = runner
        self._sampler = sampler
        self.graph_steps = 0
        self._waiting: list[_Request] = []
        self._halves: deque[list[_Request]] = deque()
        self._batch: dict[bytes, _Request] = {}  # those of it that have not ended
        self._steps: Iterator[list[Sequence]] = iter(())

    @property
    def is_full(self) -> bool:
        """Whether more requests would leave the next step as it is."""
        if self._batch or self._halves or len(self._waiting) >= BATCHES_WAITING * self._most_rows:
            return True
        tensors = [tensor for entry in self.embeddings.values() for tensor in entry.values()]
        return sum(tensor.nbytes for tensor in tensors) > WAITING_BYTES

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None:
        rules = rules or Rules(self._sampler.settings)
        length = 1 if self._runner.is_encoder_decoder else len(prompt.token_ids)
        check_fits(length + (rules.choices.depth - 1 if rules.choices else 0), self._context)
        row = Row.of(prompt, embeddings, self._family.processor)
        self.embeddings.hold(prompt, embeddings)
        self._waiting.append(_Request(name, prompt, seed, rules, row, self._context - length))

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Runs the model once, and returns a sequence for each request that ended."""
        if not self._batch:
            batch = self._halves.popleft() if self._halves else self._take_batch()
            self._batch = {request.name: request for request in batch}
            tree = batch[0].rules.choices
            self._steps = self._choose(batch, tree) if tree else self._generate(batch)
        try:
            ended = next(self._steps)
        except Exception as error:  # a model may raise anything
            if is_out_of_memory(error):
                raise
            self._isolate(error)
            return []
        for sequence in ended:
            self.embeddings.release(self._batch.pop(sequence.name).prompt)
        if not self._batch:
            self.close()
        return ended

    def close(self) -> None:
        """Frees the running batch's cache."""
        self._steps = iter(())

    def _isolate(self, error: Exception) -> None:
        batch = list(self._batch.values())
        self._batch = {}
        if len(batch) == 1:
            self.embeddings.release(batch[0].prompt)
            raise RowFailure(batch[0].name, cause_of(error))
        middle = len(batch) // 2
        self._halves.extendleft([batch[middle:], batch[:middle]])

    def _take_batch(self) -> list[_Request]:
        oldest, *others = self._waiting
        others.sort(key=lambda request: abs(request.row.length - oldest.row.length))
        batch = [oldest]
        for request in others:
            if len(batch) < self._most_rows and self._fit_together([*batch, request]):
                batch.append(request)
        self._waiting = [request for request in self._waiting if request not in batch]
        return batch

    def _fit_together(self, batch: list[_Request]) -> bool:
        first, last = batch[0], batch[-1]
        if first.row.kind != last.row.kind or first.rules.choices is not last.rules.choices:
            return False
        lengths = [request.row.length for request in batch]
        most_padding = FREE_PADDING + MOST_PADDING * max(lengths) if self._pads(first) else 0
        # A row that has ended goes on taking positions, which the model must have.
        most_steps = max(request.steps for request in batch)
        return (
            max(lengths) - min(lengths) <= most_padding
            and max(lengths) * len(batch) <= self._most_tokens
            and most_steps <= min(request.room for request in batch)
        )

    def _pads(self, request: _Request) -> bool:
        """A model without placeholders puts media before the text, and so before the padding."""
        is_placed = request.row.kind is None or bool(self._family.placeholders())
        return self._runner.takes_padding and is_placed

    def _generate(self, batch: list[_Request]) -> Iterator[list[Sequence]]:
        decoding = self._runner.start([request.row for request in batch])
        self.prefill_tokens += sum(len(request.prompt.token_ids) for request in batch)
        sequences = [self._sequence(request, int(decoding.token_ids[0, 0])) for request in batch]
        fed = 0  # tokens of each answer that the model has seen; a grammar may append several
        while True:
            running = [row for row, one in enumerate(sequences) if not one.finish_reason]
            asking = [row for row in running if len(sequences[row].output) == fed]
            if asking:
                tokens = self._sampler(decoding.logits[asking], [sequences[row] for row in asking])
                for row, token in zip(asking, tokens, strict=True):
                    sequences[row].append(token, self._sampler.end_tokens)
            yield [one for one in sequences if one.finish_reason and one.name in self._batch]
            pad_id = self._runner.pad_id
            decoding.feed([pad_id if one.finish_reason else one.output[fed] for one in sequences])
            fed += 1

    def _sequence(self, request: _Request, start_token: int) -> Sequence:
        kind = _AnswerOnly if self._runner.is_encoder_decoder else Sequence
        sequence = kind.under(
            request.rules, request.name, request.prompt, None, request.room, request.seed
        )
        if isinstance(sequence, _AnswerOnly):
            sequence.start_token = start_token
        return sequence

    def _choose(self, batch: list[_Request], tree: ChoiceTree) -> Iterator[list[Sequence]]:
        decoding = self._runner.start([request.row for request in batch])
        self.prefill_tokens += sum(len(request.prompt.token_ids) for request in batch)
        scores = np.full((len(batch), tree.node_count), np.nan)
        for _ in score_tree(decoding, tree, scores):
            yield []
        sequences = []
        for request, own in zip(batch, scores, strict=True):
            sequence = Sequence(request.name, request.prompt, None, 0, scores=own)
            # It stands for its row as a branch does: one with a score that is not finite, if any.
            sequence.branch = min(tree.branches, key=lambda one: np.isfinite(own[one.nodes]).all())
            sequence.finish_reason = "stop"
            sequences.append(sequence)
        yield sequences
