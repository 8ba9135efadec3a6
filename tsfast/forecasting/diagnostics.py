"""The exception for unusable input, and the logger for warnings about usable input."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("tsfast.forecasting")


class InputError(ValueError):
    """A file, table or setting cannot be used. The message names the cause and what to change."""


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Quote the first `limit` items for a message, and count the rest."""
    quoted = [repr(item) for item in items]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def format_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")
