"""Reads a reply that is still being written.

Each method that may need more text is a generator, which yields until that text has been fed. A
parser made of these reads like one for a whole string, and gives the same result however the
string is cut into pieces.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = " \t\r\n"

_MAX_JSON_DEPTH = 64
_SPACES = re.compile(f"[{SPACE}]*")
_JSON_SCALARS = re.compile(rf"[{SPACE},:\d.+\-Eaeflnrstu]*")  # numbers, true, false and null
_JSON_STRING_TEXT = re.compile(r'[^"\\\x00-\x1f]*')


class MismatchError(Exception):
    """The text is not what the parser expected here."""


class ReplyReader:
    """A position in a growing text. To go back, set `position` to an earlier value of it."""

    def __init__(self) -> None:
        self.position = 0
        self._text = ""
        self._is_complete = False

    def feed(self, text: str, is_last: bool) -> None:
        self._text += text
        self._is_complete = is_last

    def peek(self) -> Reading[str]:
        """Return the next character without taking it, or "" at the end of the reply."""
        while self.position == len(self._text) and not self._is_complete:
            yield
        return self._text[self.position : self.position + 1]

    def take_character(self) -> Reading[str]:
        """Take and return the next character, or "" at the end of the reply."""
        character = yield from self.peek()
        self.position += len(character)
        return character

    def take_again(self, start: int, end: int) -> str:
        """Go back, and take the text between two positions that have been reached before."""
        self.position = end
        return self._text[start:end]

    def take_run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take and return the longest run of a class of characters, given as `[...]*`."""
        start = self.position
        while True:
            if run := pattern.match(self._text, self.position):
                self.position = run.end()
            if self.position < len(self._text) or self._is_complete:
                return self._text[start : self.position]
            yield

    def take_space(self) -> Reading[str]:
        return self.take_run(_SPACES)

    def accept(self, literal: str) -> Reading[bool]:
        """Take the literal if it comes next, and return whether it did."""
        while self._ends_within(literal) and not self._is_complete:
            yield
        if not self._text.startswith(literal, self.position):
            return False
        self.position += len(literal)
        return True

    def expect(self, literal: str) -> Reading[None]:
        """Take the literal, which must come next."""
        if not (yield from self.accept(literal)):
            raise MismatchError

    def expect_or_end(self, literal: str) -> Reading[None]:
        """Take the literal, or as much of it as there is if the reply ends first."""
        if not (yield from self.accept(literal)):
            if not self._ends_within(literal):
                raise MismatchError
            self.position = len(self._text)

    def take_through(self, marker: str) -> Reading[str]:
        """Take all up to the end of the next marker, and return what came before the marker."""
        start = search_from = self.position
        while (end := self._text.find(marker, search_from)) < 0:
            if self._is_complete:
                self.position = len(self._text)
                raise MismatchError
            search_from = max(start, len(self._text) - len(marker))
            yield
        self.position = end + len(marker)
        return self._text[start:end]

    def take_json(self) -> Reading[Any]:
        """Take and parse a JSON object or list, failing as soon as the text cannot be one."""
        if (yield from self.peek()) not in ("{", "["):
            raise MismatchError
        start = self.position
        depth = 0
        while True:
            character = yield from self.take_character()
            if character == '"':
                yield from self._finish_string()
            elif character in ("{", "[") and depth < _MAX_JSON_DEPTH:
                depth += 1
            elif character in ("}", "]"):
                depth -= 1
            else:
                raise MismatchError
            if depth == 0:
                return parse_json(self._text[start : self.position])
            yield from self.take_run(_JSON_SCALARS)

    def stream_until(
        self, markers: Sequence[str], emit: Callable[[str], object], withhold: str = ""
    ) -> Reading[str]:
        """Pass text to `emit` as it arrives, up to the next marker or the end of the reply.

        A last run of the characters in `withhold` is returned instead. The marker is not taken,
        and there is no going back to an earlier position afterwards.
        """
        withheld = ""
        while True:
            end, is_found = self._find(markers)
            passed = self._text[self.position : end]
            self._text = self._text[end:]
            self.position = 0
            if released := passed.rstrip(withhold):
                emit(withheld + released)
                withheld = ""
            withheld += passed[len(released) :]
            if is_found or self._is_complete:
                return withheld
            yield

    def _find(self, markers: Sequence[str]) -> tuple[int, bool]:
        """Return where the first marker starts and True, or else where one may yet start."""
        text = self._text
        starts = [text.find(marker, self.position) for marker in markers]
        if found := [start for start in starts if start >= 0]:
            return min(found), True
        if not self._is_complete:
            longest = max(map(len, markers), default=0)
            for start in range(max(self.position, len(text) - longest), len(text)):
                if any(marker.startswith(text[start:]) for marker in markers):
                    return start, False
        return len(text), False

    def _ends_within(self, literal: str) -> bool:
        """Return whether the text so far ends part of the way through the literal."""
        ahead = self._text[self.position : self.position + len(literal)]
        return len(ahead) < len(literal) and literal.startswith(ahead)

    def _finish_string(self) -> Reading[None]:
        while True:
            yield from self.take_run(_JSON_STRING_TEXT)
            character = yield from self.take_character()
            if character == '"':
                return
            if character != "\\":
                raise MismatchError
            yield from self.take_character()


def parse_json(text: str) -> Any:
    """Parse JSON that can also be written again, which 1e999 or half a surrogate pair cannot."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MismatchError from None
    return value
