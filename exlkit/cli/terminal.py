"""Writes a model's text to stdout."""

import re
import sys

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
