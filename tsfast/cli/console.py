"""Warnings and errors on stderr, one line each."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def is_rank_zero() -> bool:
    """False in all but one of the processes that torchrun starts."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct record of the `tsfast` logger once, on rank 0."""
    printed_messages = set()

    def should_print(record: logging.LogRecord) -> bool:
        is_duplicate = record.getMessage() in printed_messages
        printed_messages.add(record.getMessage())
        return is_rank_zero() and not is_duplicate

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tsfast: %(message)s"))
    handler.addFilter(should_print)
    logger = logging.getLogger("tsfast")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def print_error(error: Exception) -> None:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"tsfast: error: {message}", file=sys.stderr)
