"""Two drawn rows, answered by transformers' `generate` and then by the engine."""

import inspect
import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.families.generic.decoder import GenericDecoder
from mmbatch.models.families.generic.family import GenericFamily
from mmbatch.models.families.generic.survey import Unfit
from mmbatch.models.families.plain import drawn, item_embeddings
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.layout import ItemKey, Prompt, embedding_places
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.plain_chat import DecodedItem
from mmbatch.models.kernels.paged import AttentionForm, PagedChunk, PagedIndex
from mmbatch.models.nn.hooks import decoder_arguments
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.plain.rows import Row
from mmbatch.pipeline.plain.runner import Runner
from mmbatch.pipeline.settings import EngineSettings, Sampling

ANSWER = "It is a"  # both sides are made to say this
STEPS = 3
BLOCK_TOKENS = 16
# Of the logits' spread. Rounding alone gives SmolLM2-135M 3e-6, 0.003 and 0.033.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.03, torch.bfloat16: 0.15}
# What the generic decoder gives the language model, or takes the place of.
DECODER_ARGUMENTS = {"inputs_embeds", "position_ids", "attention_mask"}
logger = logging.getLogger("mmbatch")


class Comparison:
    """The rows share their start, with an item in it, and one has a second if that can be.

    Rounding can hide a small difference in logits. So tokens, positions, masks and embeddings are
    compared too, and those must be equal in any precision.
    """

    @torch.inference_mode()
    def __init__(
        self, family: GenericFamily, decoder: GenericDecoder, modality: str | None
    ) -> None:
        """Takes transformers' answers, so nothing may be tuned yet. Raises `Unfit`."""
        self._family = family
        self._decoder = decoder
        self._modality = modality
        self._subject = modality or "text"
        self._model = family.model(decoder.placement)
        self._answer = (family.tokenizer.encode(ANSWER, add_special_tokens=False) * STEPS)[:STEPS]
        self._media: dict[ItemKey, Any] = {}
        self._items = {}
        for seed in range(2) if modality else ():
            key = ItemKey(bytes([seed + 1]) * 32)
            self._media[key] = drawn(self._subject, seed)
            self._items[key] = family.process(self._subject, self._media[key])
        keys = list(self._items)
        start: list[str | ItemKey] = ["Here is something to look at. ", *keys[:1]]
        short = [*start, "What is this?"]
        long = [*start, "What differs in this one, ", *keys[1:], "and what stays the same?"]
        rows = [short, long]
        takes_one = modality and not family.takes_several(modality)
        if takes_one or len(self._prompt(long).token_ids) + STEPS >= family.context_tokens:
            rows = [short, [*start, "What differs?"]]
        self._prompts = [self._prompt(row) for row in rows]
        self._expected = [self._transformers_logits(row) for row in rows]

    def check_engine(self) -> None:
        """Chunks cut each prompt, the second reuses the first's KV, and both decode together."""
        placement = self._decoder.placement
        embeddings = {}
        if self._modality:
            encoder = self._family.load_encoder(placement, self._modality)
            with torch.inference_mode():
                entries = encoder(list(self._items.values()))
            for key, entry in zip(self._items, entries, strict=True):
                embeddings[key] = {EMBEDDINGS: entry[EMBEDDINGS].cpu()}
        lengths = [len(prompt.token_ids) for prompt in self._prompts]
        settings = EngineSettings(
            kv_tokens=sum(lengths) + 4 * BLOCK_TOKENS,
            batch_tokens=lengths[0] // 2 + 1,
            block_tokens=BLOCK_TOKENS,
        )
        sampler = _Dictation(self._answer)
        engine = Engine(self._family.load_decoder(placement), settings, sampler, "")
        for number, prompt in enumerate(self._prompts):
            engine.add(bytes([number]), prompt, b"", embeddings)
        ended: list[Sequence] = []
        while len(ended) < len(self._prompts):
            ended += engine.step()
        for number, expected in enumerate(self._expected):
            ours = torch.stack([sampler.logits[bytes([number]), step] for step in range(STEPS)])
            error = _relative_error(ours, expected)
            logger.debug("On %s, the logits differ by %.2g.", self._subject, error)
            if not error <= TOLERANCES[placement.dtype]:
                raise Unfit(
                    f"on {self._subject}, its logits in the engine differ from transformers' by "
                    f"{error:.2%}"
                )

    def _prompt(self, row: list[str | ItemKey]) -> Prompt:
        parts = [
            one
            if isinstance(one, str)
            else LaidOutItem(self._subject, one, self._items[one].layout)
            for one in row
        ]
        return self._family.prompt([Message("user", parts)])

    def _transformers_logits(self, row: list[str | ItemKey]) -> Tensor:
        prompt = self._prompt(row)
        whole = Row.of(prompt, {}, None) if not prompt.items else self._whole_row(row, prompt)
        runner = Runner(self._model, self._family.text_token)
        given: dict[str, Any] = {}
        with ExitStack() as hooks:
            register = self._model.get_decoder().register_forward_pre_hook
            hook = register(lambda module, _, named: given.update(named), with_kwargs=True)
            hooks.enter_context(hook)
            survey = self._decoder.survey
            for module, form in zip(survey.modules, survey.forms, strict=True):
                check = partial(self._check_mask, prompt, form)
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
            decoding = runner.start([whole])
        if decoding.processors:
            raise Unfit("its generation settings force or suppress tokens")
        if prompt.items:
            self._check_positions(prompt, given.get("position_ids"))
            self._check_decoder_input(prompt, given)
        logits = [decoding.logits]
        for token in self._answer[:-1]:
            decoding.feed([token])
            logits.append(decoding.logits)
        return torch.cat(logits).cpu()

    def _whole_row(self, row: list[str | ItemKey], prompt: Prompt) -> Row:
        parts = [
            one if isinstance(one, str) else DecodedItem(self._subject, self._media[one])
            for one in row
        ]
        inputs = self._family.whole_row([Message("user", parts)])
        if inputs["input_ids"][0].tolist() != prompt.token_ids:
            raise Unfit(f"the tokens of its {self._subject} depend on the rest of the row")
        return Row.whole(inputs)

    def _check_mask(
        self, prompt: Prompt, form: AttentionForm, module: Any, positional: Any, named: Any
    ) -> None:
        arguments = inspect.signature(module.forward).bind(*positional, **named).arguments
        mask = named.get("attention_mask", arguments.get("attention_mask"))
        length = len(prompt.token_ids)
        keys = torch.arange(length)
        theirs = keys <= keys[:, None]
        if mask is not None:
            theirs = (mask if mask.dtype == torch.bool else mask == 0)[0, 0, :, :length].cpu()
        spans = self._decoder.spans(prompt)
        index = PagedIndex([PagedChunk([0], 0, length, spans=spans)], {}, length)
        first, last = (torch.from_numpy(bound)[:, None] for bound in index.key_range(form))
        if not torch.equal(theirs, (first <= keys) & (keys <= last)):
            raise Unfit(f"on {self._subject}, its attention mask is not one that the engine has")
        for item in prompt.items if spans else ():
            # Two such items side by side would see each other, and so share no prefix.
            if embedding_places(item.runs)[-1] == item.runs[-1].stop - 1:
                raise Unfit(f"no token closes its {self._subject}, within which all tokens attend")

    def _check_positions(self, prompt: Prompt, theirs: Tensor | None) -> None:
        length = len(prompt.token_ids)
        if theirs is None:
            theirs = torch.arange(length)
        ours = torch.from_numpy(prompt.positions_of(0, length)).T
        # Of four axes, the first only counts the tokens.
        if not (theirs.cpu().reshape(-1, length)[-3:] == ours).all():
            raise Unfit(f"the positions of its {self._subject} are not ones that the engine has")

    def _check_decoder_input(self, prompt: Prompt, given: dict[str, Any]) -> None:
        """An item must add its own embeddings to what the tokens alone give, and nothing else."""
        alone = decoder_arguments(self._model, {"input_ids": torch.tensor([prompt.token_ids])})
        for name, value in given.items():
            if name in DECODER_ARGUMENTS or not isinstance(value, Tensor | list | tuple):
                continue
            other = alone.get(name)
            is_same = isinstance(value, Tensor) and other is not None and value.equal(other)
            if not is_same and name not in ("token_type_ids", "mm_token_type_ids", "input_ids"):
                raise Unfit(f"its {self._subject} reaches the language model as `{name}` too")
        if len(prompt.items) > 1:  # encoded together, two items are rounded differently
            return
        ours = alone["inputs_embeds"][0]
        (item,) = prompt.items
        ours[embedding_places(item.runs)] = item_embeddings(self._model, self._items[item.key])
        theirs = given["inputs_embeds"][0]
        tolerance = max(1e-4, 2 * torch.finfo(theirs.dtype).eps) * theirs.abs().amax(1, True)
        if not ((ours - theirs).abs() <= tolerance).all():
            raise Unfit(f"the embeddings of its {self._subject} depend on the rest of the row")


class _Dictation(Sampler):
    """Gives every sequence the same answer, and keeps the logits by its name and step."""

    def __init__(self, answer: list[int]) -> None:
        super().__init__(Sampling(max_tokens=len(answer)), frozenset())
        self._answer = answer
        self.logits: dict[tuple[bytes, int], Tensor] = {}

    def pick(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        for sequence, row in zip(sequences, logits, strict=True):
            self.logits[sequence.name, len(sequence.output)] = row.to("cpu", copy=True).float()
        tokens = [self._answer[len(sequence.output)] for sequence in sequences]
        return torch.tensor(tokens, device=logits.device)


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    """The largest over the steps. A shift of all logits changes no answer, so it isn't counted."""
    is_allowed = theirs.amin(0) > -1e4  # some models rule tokens out
    if (ours[:, ~is_allowed] > -1e4).any():
        return 1.0
    difference = (ours - theirs)[:, is_allowed]
    return float((difference.std(1) / theirs[:, is_allowed].std(1)).max())
