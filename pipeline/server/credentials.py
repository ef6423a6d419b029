"""Which key goes to a URL, and how to keep it out of all that is shown."""

import base64
import json
import logging
import os
import re
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from mmbatch.models.errors import JobError
from mmbatch.pipeline.server_settings import ServerSettings, base_url

OPENAI_URL = "https://api.openai.com/v1"
SHORTEST_SECRET = 6  # in a query or as a user: hiding the 1 of `?v=1` would garble every message


def is_openai_url(url: str) -> bool:
    """Whether OpenAI's own tools would send OPENAI_API_KEY there."""
    usual = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
    return urlsplit(base_url(url))[:2] == urlsplit(base_url(usual))[:2]


def api_key(settings: ServerSettings, url: str) -> str:
    """Empty if this URL gets none."""
    name = settings.api_key_env
    if name is None and not is_openai_url(url):
        return ""
    key = os.environ.get(name or "OPENAI_API_KEY", "").strip()
    if name and not key:
        shown = f" ({name})" if name.isupper() else ""  # any other may be the key itself
        raise JobError(f"The environment variable that `server.api_key_env` names{shown} is empty.")
    if not (key.isascii() and key.isprintable()):
        raise JobError("The server's key has a line break, or a character that is not ASCII.")
    return key


def basic_login(url: str) -> str:
    """The URL's user and password as a header holds them. Empty if it has none."""
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return ""
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return base64.b64encode(login.encode()).decode()


class Secrets(logging.Filter):
    """Hides the keys, and the secrets in the URLs, which a server may echo in its errors."""

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__()
        forms = set()
        for url in settings.url:
            for secret in filter(None, [api_key(settings, url), *_secrets_in(url)]):
                forms |= {secret, unquote(secret), quote(secret, safe=""), quote_plus(secret)}
                forms |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if forms else None

    def hidden_in(self, text: str) -> str:
        return self._pattern.sub("[hidden]", text) if self._pattern else text

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = self.hidden_in(record.getMessage())
        record.args = ()
        record.exc_info = None  # a traceback quotes the URL too
        return True


def _secrets_in(url: str) -> list[str]:
    parts = urlsplit(url)
    user = parts.username or ""
    in_query = [value or name for name, value in parse_qsl(parts.query, keep_blank_values=True)]
    secrets = [value for value in [*in_query, user] if len(value) >= SHORTEST_SECRET]
    return [*secrets, parts.password or user, basic_login(url)]
