"""Brings a model's text to stdout, and lets Ctrl-C end it."""

import re
import signal
import sys
from collections.abc import Callable

from exlkit.generation.results import Result
from exlkit.generation.stream import Stream

# Every control character but tab and newline. Without them no escape sequence can begin.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Shows control characters as their Unicode pictures, so that a terminal obeys none."""

    def picture(match: re.Match[str]) -> str:
        code = ord(match[0])
        return "" if match[0] == "\r" else chr(0x2400 + code) if code < 0x20 else "\ufffd"

    return _CONTROLS.sub(picture, text)


def write_reply(text: str) -> None:
    """A pipe or a file gets the text exactly."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def follow(stream: Stream, show: Callable[[str], object]) -> Result:
    """Shows a whole reply. Ctrl-C cancels it, and a second one interrupts as usual.

    The first raises nothing, because a renderer or a finaliser might swallow the exception.
    """

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        stream.cancel()

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, cancel)
    try:
        for chunk in stream:
            show(chunk.text)
    finally:
        signal.signal(signal.SIGINT, usual)
    return stream.result
