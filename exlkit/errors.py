"""The one exception that users handle, and helpers for its messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ExlkitError(Exception):
    """A file, an option or a request is wrong. The message says which, and what to do."""


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Puts the name of a file or an argument before any error's message."""
    try:
        yield
    except ExlkitError as error:
        raise ExlkitError(f"{subject}: {error}") from None


def shown(value: object, limit: int = 80) -> str:
    """A repr that is short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."
