"""Keep passwords and API keys out of names, messages, tracebacks and files."""

import os
import re
from collections.abc import Iterable

REDACTED_TEXT = "[hidden]"
SECRET_NAME_PATTERN = re.compile(r"(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
MIN_SECRET_LENGTH = 6  # Shorter values, such as "1" or "true", occur in any text.

_USERINFO_PATTERN = re.compile(r"(?<=://)\S*@")
_QUERY_OPTION_PATTERN = re.compile(r"(?<=[?&])([\w-]+)=([^&\s'\"]+)")


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove credentials from text that is about to be printed or stored.

    Args:
        text: A message or a traceback.
        secrets: Values to hide, besides those of environment variables with names such as `OPENPI_API_KEY`.

    Returns:
        The text without those values, the `user:password@` of URLs, and query options such as `token=...`.
    """
    values = [value for name, value in os.environ.items() if SECRET_NAME_PATTERN.search(name)]
    # A value with a line break is quoted with an escape, so each of its words is hidden on its own.
    words = {word for value in values for word in value.split() if len(word) >= MIN_SECRET_LENGTH}
    for secret in sorted(words.union(filter(None, secrets)), key=len, reverse=True):
        text = text.replace(secret, REDACTED_TEXT)
    return _QUERY_OPTION_PATTERN.sub(_hide_option, _USERINFO_PATTERN.sub("", text))


def _hide_option(option: re.Match[str]) -> str:
    return (
        f"{option[1]}={REDACTED_TEXT}"
        if SECRET_NAME_PATTERN.search(option[1].replace("-", "_"))
        else option[0]
    )
