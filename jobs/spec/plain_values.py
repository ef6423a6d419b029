"""The form in which a value that a user typed is compared with an answer or a cell."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

_TRUTH = {"true": "yes", "false": "no", "yes": "yes", "no": "no"}
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,30})\.\d{1,30}")


def plain_cell(value: Any) -> str:
    """Without the space around it. 7.0 is 7, and true is yes."""
    text = str(value).strip()
    if _DECIMAL.fullmatch(text):
        return str(Decimal(text)).rstrip("0").rstrip(".")
    return _TRUTH.get(text.casefold(), text)


def plain_answer(value: Any) -> str:
    """Also without case, and without the punctuation around it."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return plain_cell(text.strip(" \"'`*").rstrip(" .,!?;:\u3002") or text)
