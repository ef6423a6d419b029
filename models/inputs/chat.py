"""Turns messages into a prompt through the model's own chat template."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.inputs.layout import ItemKey, ItemLayout, PlacedItem, Prompt, spread_positions
from mmbatch.models.inputs.message import Message, items_of

# Put inside a control token's spelling, this noncharacter hides it from the tokenizer.
BREAK = "\ufdd0"
LITERAL_BREAK = f"{BREAK}\ufdd1"
SPLIT_TOKEN = f"{BREAK}\ufdd2"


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

    def __init__(self, tokenizer: Any, template: str | None, placeholders: dict[str, str]) -> None:
        """`placeholders` holds the text that the template writes for each modality."""
        if not template:
            raise JobError("The model has no chat template. Use its instruction-tuned version.")
        self._tokenizer = tokenizer
        self._template = template
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._control = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch(r"<.+>", token.content)
        }
        self.control_ids = set(self._control)
        self._placeholders = placeholders
        self._placeholder = _any_of(placeholders.values())
        self._reserved = _any_of([*self._control.values(), *placeholders.values()])
        self._takes_parts = self._template_takes_parts()

    def prompt(self, messages: Sequence[Message[LaidOutItem]]) -> Prompt:
        items = items_of(messages)
        chat = [
            {"role": message.role, "content": list(map(self._content, message.parts))}
            for message in messages
        ]
        texts = self._placeholder.split(self.render(chat))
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
        return self._expand(text, anchors)

    def cut_item(self, expansion: str) -> tuple[str, list[int], str]:
        """An item's expansion as: text, the tokens between its outermost control tokens, text."""
        controls = list(self._reserved.finditer(expansion))
        start = controls[0].start()
        stop = controls[-1].end()
        tokens = self._backend.encode(expansion[start:stop], add_special_tokens=False).ids
        return expansion[:start], tokens, expansion[stop:]

    def render(self, chat: list[dict[str, Any]]) -> str:
        """Messages in transformers' form as text. Some templates take each as one string."""
        if self._takes_parts:
            return self._apply_template(chat)
        as_strings = []
        for message in chat:
            text = "".join(map(self._spelling, message["content"]))
            as_strings.append({**message, "content": text})
        return self._apply_template(as_strings)

    def _spelling(self, part: dict[str, str]) -> str:
        return part["text"] if part["type"] == "text" else self._placeholders[part["type"]]

    def _template_takes_parts(self) -> bool:
        content = [{"type": "image"}, {"type": "text", "text": LITERAL_BREAK}]
        try:
            rendered = self._apply_template([{"role": "user", "content": content}])
        except (TemplateError, TypeError):
            return False
        return LITERAL_BREAK in rendered and self._placeholder.search(rendered) is not None

    def _apply_template(self, chat: list[dict[str, Any]]) -> str:
        rendered: str = self._tokenizer.apply_chat_template(
            chat, chat_template=self._template, add_generation_prompt=True, tokenize=False
        )
        return rendered

    def _content(self, part: str | LaidOutItem) -> dict[str, str]:
        if isinstance(part, LaidOutItem):
            return {"type": part.modality}
        text = part.replace(BREAK, LITERAL_BREAK)
        while self._reserved.search(text):  # one spelling may hold another
            text = self._reserved.sub(lambda found: SPLIT_TOKEN.join(found[0]), text)
        return {"type": "text", "text": text}

    def _expand(self, text: str, anchors: dict[int, LaidOutItem]) -> Prompt:
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = encoding.ids
        offsets = encoding.offsets
        token_ids: list[int] = []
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
        positions = spread_positions(len(token_ids), blocks) if blocks else None
        return Prompt(token_ids, tuple(placed), positions)

    def _as_text(self, escaped: str) -> list[int]:
        text = escaped.replace(SPLIT_TOKEN, "").replace(LITERAL_BREAK, BREAK)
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


def _item_between(anchors: dict[int, LaidOutItem], start: int, stop: int) -> LaidOutItem | None:
    for character in range(start, stop):
        if character in anchors:
            return anchors[character]
    return None


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(set(spellings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
