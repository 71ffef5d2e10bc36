"""Turns token bytes into text as early as it is safe to show."""

import codecs
from collections.abc import Iterable

from exlkit.text.automaton import Automaton
from exlkit.util.errors import RequestError, short_repr


class StopMatcher:
    """Passes a stream of text on, up to the first stop string."""

    def __init__(self, stops: Iterable[str] | Automaton) -> None:
        self.matched: str | None = None
        self._automaton = stops if isinstance(stops, Automaton) else Automaton(stops)
        self._state = self._automaton.start
        self._held = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, can_stop: bool = True) -> str:
        """Take more text, and return all that can no longer be part of a stop string.

        Unless `can_stop` is set, a stop string that this text completes is ordinary text.
        """
        if self.matched is not None:
            return ""
        if not self._automaton.start.patterns:
            return text
        pending = self._held + text
        for end, character in enumerate(text, len(self._held) + 1):
            self._state = self._automaton.advance(self._state, character)
            if can_stop and self._state.match is not None:
                self.matched = self._state.match
                self._held = ""
                return pending[: end - len(self.matched)]
        safe_length = len(pending) - self._state.length
        self._held = pending[safe_length:]
        return pending[:safe_length]

    def flush(self) -> str:
        """Return what is held back, and start afresh."""
        held = self._held
        self._held = ""
        self._state = self._automaton.start
        return held


class Utf8Decoder:
    """Decodes bytes that may end within a character. What is not UTF-8 becomes U+FFFD."""

    def __init__(self) -> None:
        self.unfinished = b""

    def decode(self, data: bytes, final: bool = False) -> str:
        data = self.unfinished + data
        text, used_bytes = codecs.utf_8_decode(data, "replace", final)
        self.unfinished = data[used_bytes:]
        return text


class TokenStreamer:
    """Releases whole characters, holding back only what may yet become a stop string.

    `stop` is a string or several; anything else raises `RequestError`. The stop string that
    completes first wins, and of those the longest. It and all that follows are dropped. Bytes that
    are not UTF-8 become U+FFFD.
    """

    def __init__(self, stop: str | Iterable[str] = ()) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) for text in stops):
            raise RequestError(
                f"stop is {short_repr(stop)}, and should be a string or a list of them."
            )
        self._matcher = StopMatcher(stops)
        self._decoder = Utf8Decoder()

    @property
    def matched(self) -> str | None:
        """The stop string that was found, if any."""
        return self._matcher.matched

    @property
    def is_holding(self) -> bool:
        """Whether some of what was pushed is still held back."""
        return self._matcher.is_holding or bool(self._decoder.unfinished)

    def push(self, token_bytes: bytes) -> str:
        """Take the bytes of the next token, and return the text that they release."""
        return self._matcher.push(self._decoder.decode(token_bytes))

    def flush(self) -> str:
        """Return what was held back. Call it once no more tokens will come."""
        last = self._decoder.decode(b"", final=True)
        return self._matcher.push(last) + self._matcher.flush()
