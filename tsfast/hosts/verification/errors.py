"""The outcomes of a failed verification."""

import traceback


class VerificationError(Exception):
    """The host's code may do something that the probes cannot observe."""


class MismatchError(VerificationError):
    """A probe's results differ between the host and the adapter."""

    def __init__(self, message: str, passed_count: int = 0) -> None:
        super().__init__(message)
        self.passed_count = passed_count  # the probes that agreed before this one


class HostError(MismatchError):
    """The host's code raised an exception in a probe."""


class InternalError(Exception):
    """tsfast or an adapter raised an exception in a probe, which says nothing about the host's code."""

    def __init__(self, dialect_name: str, cause: Exception) -> None:
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        super().__init__(
            f"internal error in tsfast while probing the dialect {dialect_name}: "
            f"{format_exception(cause)} ({frame.filename}:{frame.lineno})"
        )
        self.__cause__ = cause


def format_exception(error: Exception) -> str:
    """The exception's class and the first line of its message."""
    return f"{type(error).__name__}: {str(error).partition('\n')[0]}"
