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
    """The base of every error that exlkit raises. The message says what is wrong and what to do.

    It is raised itself where no subclass fits, as for a bad keyword of `load`.
    """

    # The separate messages, where one error reports several problems at once.
    _problems: tuple[str, ...] = ()


class CheckpointError(ExlkitError):
    """A model's files cannot be found, are damaged, or describe what exlkit does not run."""


class RequestError(ExlkitError):
    """A prompt or an option is wrong. The same request would fail again, and others would not."""


class PromptTooLongError(RequestError):
    """A prompt does not fit the context.

    `limit` is the most tokens that the prompt could have had, and `tokens` is how many it has. For
    text that is refused by its size alone, before it is tokenised, `tokens` is an estimate.
    """

    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.limit = limit

    def __reduce__(self) -> tuple[type["PromptTooLongError"], tuple[str, int, int]]:
        # Without this, the error could not be unpickled when it leaves a worker process.
        return type(self), (str(self), self.tokens, self.limit)


class BackendError(ExlkitError):
    """The backend cannot start, has failed or is closed. The request itself may be sound."""


@contextmanager
def errors_as(error_class: type[ExlkitError]) -> Iterator[None]:
    """Give this class to any error in the block that has no class of its own yet.

    Helpers that read files or check values serve many callers, so only the caller knows the cause.
    """
    try:
        yield
    except ExlkitError as error:
        if type(error) is not ExlkitError:
            raise
        classified = error_class(*error.args)
        classified._problems = error._problems
        raise classified.with_traceback(error.__traceback__) from error.__cause__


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


def is_out_of_gpu_memory(error: RuntimeError) -> bool:
    """Return whether torch, CUDA, cuBLAS or cuDNN lacked memory. Only torch's has its own class."""
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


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
