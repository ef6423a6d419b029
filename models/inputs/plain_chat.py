"""The chat format of a model that only transformers runs. It may have no template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.chat import LITERAL_BREAK, ChatFormat, TemplateOptions
from mmbatch.models.inputs.message import Message


class DecodedItem(NamedTuple):
    modality: str
    media: Any  # a Pillow image, a `Video` or a `Recording`


class PlainChat(ChatFormat):
    def escaped_text(
        self, messages: Sequence[Message[DecodedItem]], options: TemplateOptions = None
    ) -> str:
        """The prompt with a placeholder for each item. A hopelessly long one is refused."""
        chat = []
        for message in messages:
            content = []
            for part in message.parts:
                if isinstance(part, str):
                    content.append(self._content(part))
                else:
                    content.append({"type": part.modality})
            chat.append({"role": message.role, "content": content})
        text = self.render(chat, options)
        self._check_length(text)
        return text

    def _template_takes_parts(self) -> bool:
        """A template for strings fails on a list, or prints it as Python would."""
        content = [{"type": "text", "text": LITERAL_BREAK}]
        try:
            rendered = self._apply_template([{"role": "user", "content": content}])
        except (TemplateError, TypeError, AttributeError, RowError):
            return False
        return LITERAL_BREAK in rendered
