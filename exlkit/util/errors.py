"""The one exception that users handle, and helpers for its messages."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# It stops early in a value that is huge or deep.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


class ExlkitError(Exception):
    """A file, an option or a request is wrong. The message says which, and what to do."""


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Puts the name of a file or an argument before any error's message."""
    try:
        yield
    except ExlkitError as error:
        raise ExlkitError(f"{subject}: {error}") from None


class Problems:
    """Gathers the errors of checks that do not depend on each other, to report them together."""

    _MOST_LISTED = 12

    def __init__(self) -> None:
        self.found: list[str] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except ExlkitError as error:
            self.found += problems_of(error)

    def raise_any(self) -> None:
        found = list(dict.fromkeys(self.found))
        if len(found) == 1:
            raise ExlkitError(found[0])
        if found:
            lines = [f"{number}. {one}" for number, one in enumerate(found[: self._MOST_LISTED], 1)]
            more = [f"... and {len(found) - len(lines)} more."] * (len(found) > len(lines))
            error = _SeveralError("\n".join([f"There are {len(found)} problems.", *lines, *more]))
            error.problems = found
            raise error


class _SeveralError(ExlkitError):
    problems: list[str]


def problems_of(error: ExlkitError) -> list[str]:
    return error.problems if isinstance(error, _SeveralError) else [str(error)]


def shown(value: object, limit: int = 80) -> str:
    """A repr that is short enough for a message."""
    text = _BRIEF.repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(name[:100], names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."
