"""Turns messages into a prompt through the model's own chat template."""

import functools
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.inputs import reasoning
from mmbatch.models.inputs.layout import (
    ItemKey,
    ItemLayout,
    PlacedItem,
    Prompt,
    check_fits,
    spread_positions,
)
from mmbatch.models.inputs.length import PIECE_CHARACTERS, least_token_counts
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.template import (
    CLOSE_REASONING,
    spelled,
    template_arguments,
    with_fixed_date,
    without_template,
)

# Put inside a control token's spelling, this noncharacter hides it from the tokenizer.
BREAK = "\ufdd0"
LITERAL_BREAK = f"{BREAK}\ufdd1"
SPLIT_TOKEN = f"{BREAK}\ufdd2"
MESSAGES_AT_FIRST = 1024

TemplateOptions = Mapping[str, Any] | None
"""A request's arguments for the chat template: its variables, and how the prompt ends."""


@dataclass(frozen=True)
class LaidOutItem:
    """An item whose tokens are known, and that has no place in a prompt yet."""

    modality: str
    key: ItemKey
    layout: ItemLayout


class ChatFormat:
    """Users' text stays text here: only the template and the items give control tokens.

    transformers' `sanitize_control_tokens` is not used: it tokenises such text apart from its
    neighbours, and misses placeholders that are not in the vocabulary.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        placeholders: dict[str, str],
        context_tokens: int,
    ) -> None:
        """`placeholders` holds the text that the template writes for each modality."""
        self._tokenizer = tokenizer
        self._template = with_fixed_date(template or "")
        self._context_tokens = context_tokens
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._control = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch(r"<.+>", token.content)
        }
        self.control_ids = set(self._control)
        added = tokenizer.added_tokens_decoder.values()
        self._takes_space_before = {token.content for token in added if token.lstrip}
        self._takes_space_after = {token.content for token in added if token.rstrip}
        self._placeholders = placeholders
        self._placeholder = _any_of(placeholders.values())
        self._reserved = _any_of([*self._control.values(), *placeholders.values()])
        self._takes_parts = bool(template) and self._template_takes_parts()
        # A template writes these itself.
        self._first_tokens, self._last_tokens = ([], []) if template else self._added_around_text()

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuses a job's `chat_template_kwargs` that could have no effect."""
        if not self._template:
            raise JobError("The model has no chat template. Remove `chat_template_kwargs`.")
        for name in variables:
            if name in self._library_arguments:
                raise JobError(f"`chat_template_kwargs` can't set `{name}`.")

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        count = MESSAGES_AT_FIRST
        while count < len(messages):  # a hopeless chat is given up before all of it is rendered
            if messages[count - 1].role == "user":
                text, _ = self._text_and_anchors(messages[:count], options)
                self._check_length(text)
                count *= 2
            count += 1
        text, anchors = self._text_and_anchors(messages, options)
        self._check_length(text)
        return self._expand(text, anchors)

    def _text_and_anchors(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions
    ) -> tuple[str, dict[int, LaidOutItem]]:
        """The prompt as text, and each item by the character at which it stands."""
        items = items_of(messages)
        chat = [
            {"role": message.role, "content": list(map(self._content, message.parts))}
            for message in messages
        ]
        texts = self._placeholder.split(self.render(chat, options))
        if len(texts) != len(items) + 1:
            raise RowError(
                f"the model's chat template placed {len(texts) - 1} of the {len(items)} media items"
            )
        # An item stands as its first token while the text around it is tokenised.
        text = texts[0]
        anchors: dict[int, LaidOutItem] = {}
        for item, following in zip(items, texts[1:], strict=True):
            text += item.layout.text_before
            anchors[len(text)] = item
            text += self._control[item.layout.token_ids[0]] + item.layout.text_after + following
        return text, anchors

    def _check_length(self, text: str) -> None:
        """A hopeless text is given up after about one context of it."""
        if len(text) > PIECE_CHARACTERS:
            for least_tokens in accumulate(self._least_token_counts(text)):
                check_fits(least_tokens, self._context_tokens)

    def cut_item(self, expansion: str) -> tuple[str, list[int], str]:
        """An item's expansion as: text, the tokens between its outermost control tokens, text."""
        controls = list(self._reserved.finditer(expansion))
        start = controls[0].start()
        stop = controls[-1].end()
        tokens = self._backend.encode(expansion[start:stop], add_special_tokens=False).ids
        return expansion[:start], tokens, expansion[stop:]

    def render(self, chat: list[dict[str, Any]], options: TemplateOptions = None) -> str:
        """Messages in transformers' form as text. Some templates take each as one string."""
        if not self._template:
            return without_template(chat, self._placeholders)
        if self._takes_parts:
            return self._apply_template(chat, options)
        as_strings = []
        for message in chat:
            text = spelled(message["content"], self._placeholders)
            as_strings.append({**message, "content": text})
        return self._apply_template(as_strings, options)

    def _added_around_text(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before and after any text."""
        encoding = self._backend.encode("a")
        own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def _template_takes_parts(self) -> bool:
        content = [{"type": "image"}, {"type": "text", "text": LITERAL_BREAK}]
        try:
            rendered = self._apply_template([{"role": "user", "content": content}])
        except (TemplateError, TypeError, RowError):
            return False
        return LITERAL_BREAK in rendered and self._placeholder.search(rendered) is not None

    def _apply_template(self, chat: list[dict[str, Any]], options: TemplateOptions = None) -> str:
        options = options or {}
        for name in options:
            if name in self._library_arguments:
                raise RowError(f"`chat_template_kwargs` can't set `{name}`")
        arguments = template_arguments(chat, self._escaped_within(dict(options)))
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                chat, chat_template=self._template, tokenize=False, **arguments
            )
        except ValueError as error:  # whose later sentences quote the whole chat
            raise RowError(f"the model's chat template failed: {error!s:.120}") from None
        if options.get(CLOSE_REASONING):
            return reasoning.closed(rendered)
        return rendered

    @functools.cached_property
    def _library_arguments(self) -> set[str]:
        """Names that mean something to transformers, and so are no variables of the template."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        names = {*parameters, "messages", "conversations"}
        return names - {"continue_final_message", "add_generation_prompt"}

    def _content(self, part: str | LaidOutItem) -> dict[str, str]:
        if isinstance(part, LaidOutItem):
            return {"type": part.modality}
        return {"type": "text", "text": self._escaped(part)}

    def _escaped_within(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escaped(value)
        if isinstance(value, list):
            return list(map(self._escaped_within, value))
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped_within(one) for key, one in value.items()}
        return value

    def _escaped(self, text: str) -> str:
        text = text.replace(BREAK, LITERAL_BREAK)
        while self._reserved.search(text):  # one spelling may hold another
            text = self._reserved.sub(_split_spelling, text)
        return text

    def _least_token_counts(self, text: str) -> Iterator[int]:
        """Their sum is no more than the tokens that `_expand` would give."""
        controls = ["", *self._reserved.findall(text), ""]
        plain = []
        for (before, after), between in zip(
            pairwise(controls), self._reserved.split(text), strict=True
        ):
            if before in self._takes_space_after:
                between = between.lstrip()
            if after in self._takes_space_before:
                between = between.rstrip()
            if BREAK in between:
                yield from least_token_counts(_unescaped(between), self._without_control)
            else:
                plain.append(between)
            plain.append(after)
        yield from least_token_counts("".join(plain), self._backend)

    def _expand(self, text: str, anchors: dict[int, LaidOutItem]) -> Prompt:
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = encoding.ids
        offsets = encoding.offsets
        token_ids = list(self._first_tokens)
        placed = []
        blocks = []
        controls = [index for index, token in enumerate(ids) if token in self._control]
        first_token = first_character = 0
        for index in [*controls, len(ids)]:
            start = stop = len(text)
            if index < len(ids):
                start, stop = offsets[index]
            between = text[first_character:start]
            if BREAK in between:
                token_ids += self._as_text(between)
            else:
                token_ids += ids[first_token:index]
            item = _item_between(anchors, start, stop)
            if item:
                runs = tuple(run.shifted(len(token_ids)) for run in item.layout.runs)
                placed.append(PlacedItem(item.key, runs))
                if item.layout.positions:
                    blocks.append((len(token_ids), np.reshape(item.layout.positions, (-1, 3))))
                token_ids += item.layout.token_ids
            else:
                token_ids += ids[index : index + 1]
            first_token = index + 1
            first_character = stop
        token_ids += self._last_tokens
        positions = spread_positions(len(token_ids), blocks) if blocks else None
        return Prompt(token_ids, tuple(placed), positions)

    def _as_text(self, escaped: str) -> list[int]:
        text = _unescaped(escaped)
        ids: list[int] = self._without_control.encode(text, add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def _without_control(self) -> Tokenizer:
        description = json.loads(self._backend.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._control
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _split_spelling(found: re.Match[str]) -> str:
    return found[0][0] + SPLIT_TOKEN + found[0][1:]


def _unescaped(text: str) -> str:
    return text.replace(SPLIT_TOKEN, "").replace(LITERAL_BREAK, BREAK)


def _item_between(anchors: dict[int, LaidOutItem], start: int, stop: int) -> LaidOutItem | None:
    for character in range(start, stop):
        if character in anchors:
            return anchors[character]
    return None


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Grouped by their starts, so that a "<" in a text is not tried against each of hundreds."""
    endings = defaultdict(list)
    for spelling in sorted(set(spellings), key=len, reverse=True):
        endings[re.escape(spelling[:2])].append(re.escape(spelling[2:]))
    groups = [f"{start}(?:{'|'.join(rest)})" for start, rest in endings.items()]
    return re.compile("|".join(groups) or "(?!)")
