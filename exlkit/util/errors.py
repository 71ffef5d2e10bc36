"""The exceptions that users handle, and helpers for their messages."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_LISTED_PROBLEMS = 12

# Unlike `repr`, this stops early in a value that is huge or deep.
_BOUNDED_REPR = reprlib.Repr()
_BOUNDED_REPR.maxstring = 200
_BOUNDED_REPR.maxother = 200


class ExlkitError(Exception):
    """A file, an option or a request is wrong. The message says which, and what to do."""

    # The separate messages, where one error reports several problems at once.
    _problems: tuple[str, ...] = ()


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Put the name of a file or an argument before the message of any error, keeping its class."""
    try:
        yield
    except ExlkitError as error:
        error.args = (f"{subject}: {error}",)
        error._problems = ()
        raise


class Problems:
    """Gathers the errors of checks that do not depend on each other, to report them together."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Record an error that the block raises, and carry on after the block."""
        try:
            yield
        except ExlkitError as error:
            self.messages += problems_of(error)

    def raise_any(self) -> None:
        """Raise one error that lists every distinct problem, if there is any."""
        messages = list(dict.fromkeys(self.messages))
        if not messages:
            return
        if len(messages) == 1:
            raise ExlkitError(messages[0])
        lines = [f"There are {len(messages)} problems."]
        for number, message in enumerate(messages[:_MAX_LISTED_PROBLEMS], 1):
            lines.append(f"{number}. {message}")
        if len(messages) > _MAX_LISTED_PROBLEMS:
            lines.append(f"... and {len(messages) - _MAX_LISTED_PROBLEMS} more.")
        error = ExlkitError("\n".join(lines))
        error._problems = tuple(messages)
        raise error


def problems_of(error: ExlkitError) -> list[str]:
    """Return the message of each problem that an error reports."""
    return list(error._problems) or [str(error)]


def short_repr(value: object, limit: int = 80) -> str:
    """Return a repr of at most `limit` characters, for use in a message."""
    text = _BOUNDED_REPR.repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to a wrong one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:100], names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}."
