"""Writes a model's text to the terminal safely, and lets Ctrl-C end a reply."""

import re
import signal
import sys
from collections.abc import Callable

from exlkit.generation.results import Chunk, Result
from exlkit.generation.stream import Stream
from exlkit.text.tokenizer import Tokenizer
from exlkit.util.progress import wait_under_bar

# Every control character but tab and newline. Without them no escape sequence can begin.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A carriage return before a line feed, which may come with the next piece of text.
_LINE_ENDING_RETURN = re.compile(r"\r$", re.MULTILINE)
# Unicode has a picture for each of the first 32 characters, in their order, from here on.
_FIRST_CONTROL_PICTURE = 0x2400


def harmless(text: str) -> str:
    """Replace control characters with visible symbols, so that a terminal obeys none of them."""
    return _CONTROL_CHARACTERS.sub(_symbol_for_control, _LINE_ENDING_RETURN.sub("", text))


def _symbol_for_control(match: re.Match[str]) -> str:
    character = match[0]
    if character < " ":
        return chr(_FIRST_CONTROL_PICTURE + ord(character))
    return "\N{REPLACEMENT CHARACTER}"


def dimmed(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m"


def write_reply(text: str) -> None:
    """Write text to stdout at once. A pipe or a file gets it exactly, and a terminal safely."""
    if sys.stdout.isatty():
        text = harmless(text)
    sys.stdout.write(text)
    sys.stdout.flush()


def note(text: str, dim: bool = True) -> None:
    """Write a line to stderr, where it does not mix with the replies that a pipe collects."""
    text = harmless(text)
    print(dimmed(text) if dim and sys.stderr.isatty() else text, file=sys.stderr)


def print_logprobs(result: Result, tokenizer: Tokenizer) -> None:
    """Write each token's log-probability and its alternatives to stderr, if they were asked for."""

    def describe(token_id: int, logprob: float) -> str:
        text = tokenizer.token_bytes(token_id).decode(errors="backslashreplace")
        return f"{logprob:8.4f} {text!r}"

    for position in result.logprobs or ():
        line = describe(position.token_id, position.logprob)
        if position.top:
            alternatives = (describe(*pair).strip() for pair in position.top.items())
            line = f"{line:<24} top: {', '.join(alternatives)}"
        note(line, dim=False)


def follow(stream: Stream, show: Callable[[Chunk], object], show_progress: bool) -> Result:
    """Pass each chunk of a reply to `show`, and return the result. A long prompt gets a bar.

    The first Ctrl-C cancels the reply, and a second one interrupts the program as usual. The first
    raises nothing, because a renderer or a finaliser might swallow the exception.
    """
    previous_handler = signal.getsignal(signal.SIGINT)

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        stream.cancel()

    signal.signal(signal.SIGINT, cancel)
    try:
        if show_progress:
            wait_under_bar("Reading the prompt", stream.wait, lambda: stream.progress)
        for chunk in stream:
            show(chunk)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return stream.result
