"""The public exception type."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of every error that a user's input can cause."""


@contextmanager
def convert_os_errors(message: str) -> Iterator[None]:
    """Raise an `OSError` of the block as an `Error`: `message`, then the system's reason."""
    try:
        yield
    except OSError as error:
        raise Error(f"{message}: {error.strerror}") from error
