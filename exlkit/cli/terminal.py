"""Writes a model's text to stdout safely, and lets Ctrl-C end a reply."""

import re
import signal
import sys
from collections.abc import Callable

from exlkit.generation.results import Result
from exlkit.generation.stream import Stream

# Every control character but tab and newline. Without them no escape sequence can begin.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Unicode has a picture for each of the first 32 characters, in their order, from here on.
_FIRST_CONTROL_PICTURE = 0x2400


def harmless(text: str) -> str:
    """Replace control characters with visible symbols, so that a terminal obeys none of them."""
    return _CONTROL_CHARACTERS.sub(_symbol_for_control, text)


def _symbol_for_control(match: re.Match[str]) -> str:
    character = match[0]
    if character == "\r":
        return ""
    if character < " ":
        return chr(_FIRST_CONTROL_PICTURE + ord(character))
    return "\N{REPLACEMENT CHARACTER}"


def write_reply(text: str) -> None:
    """Write text to stdout at once. A pipe or a file gets it exactly, and a terminal safely."""
    if sys.stdout.isatty():
        text = harmless(text)
    sys.stdout.write(text)
    sys.stdout.flush()


def follow(stream: Stream, show: Callable[[str], object]) -> Result:
    """Pass each piece of a reply to `show`, and return the result.

    The first Ctrl-C cancels the reply, and a second one interrupts the program as usual. The first
    raises nothing, because a renderer or a finaliser might swallow the exception.
    """
    previous_handler = signal.getsignal(signal.SIGINT)

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        stream.cancel()

    signal.signal(signal.SIGINT, cancel)
    try:
        for chunk in stream:
            show(chunk.text)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return stream.result
