"""Turns token bytes into text as early as it is safe to show."""

import codecs
from collections import deque
from collections.abc import Iterable

from exlkit.util.errors import ExlkitError, short_repr


class StopMatcher:
    """Finds the first stop string in a stream of text, in time linear in both (Aho-Corasick)."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.matched: str | None = None
        self._held = ""
        # A state is a prefix of some stop string, and state 0 is the empty one.
        self._state = 0
        self._next: list[dict[str, int]] = [{}]
        self._length = [0]
        self._longest_stop: list[str | None] = [None]
        for stop in stops:
            self._add(stop)
        self._fallback = [0] * len(self._next)
        self._link()

    def push(self, text: str) -> str:
        """Returns all that can no longer be part of a stop string."""
        if self.matched is not None:
            return ""
        pending = self._held + text
        for end, character in enumerate(text, len(self._held) + 1):
            self._state = self._advance(self._state, character)
            if (stop := self._longest_stop[self._state]) is not None:
                self.matched, self._held = stop, ""
                return pending[: end - len(stop)]
        safe = len(pending) - self._length[self._state]
        self._held = pending[safe:]
        return pending[:safe]

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def flush(self) -> str:
        held, self._held, self._state = self._held, "", 0
        return held

    def scan(self, text: str) -> tuple[int, bool]:
        """Where the first stop begins and True, or else where one may yet begin. Keeps no state."""
        state = 0
        for end, character in enumerate(text, 1):
            state = self._advance(state, character)
            if (stop := self._longest_stop[state]) is not None:
                return end - len(stop), True
        return len(text) - self._length[state], False

    def _add(self, stop: str) -> None:
        state = 0
        for character in stop:
            if character not in self._next[state]:
                self._next[state][character] = len(self._next)
                self._next.append({})
                self._length.append(self._length[state] + 1)
                self._longest_stop.append(None)
            state = self._next[state][character]
        self._longest_stop[state] = stop or None

    def _link(self) -> None:
        """Points each state at its longest proper suffix that is also a state."""
        queue = deque(self._next[0].values())
        while queue:
            parent = queue.popleft()
            for character, child in self._next[parent].items():
                suffix = self._fallback[child] = self._advance(self._fallback[parent], character)
                self._longest_stop[child] = self._longest_stop[child] or self._longest_stop[suffix]
                queue.append(child)

    def _advance(self, state: int, character: str) -> int:
        while state and character not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(character, 0)


class TokenStreamer:
    """Releases whole characters, holding back only what may yet become a stop string.

    The stop string that completes first wins, and of those the longest. It and all that follows
    are dropped. Bytes that are not UTF-8 become U+FFFD.
    """

    def __init__(self, stop: str | Iterable[str] = ()) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(one, str) for one in stops):
            raise ExlkitError(
                f"stop is {short_repr(stop)}, and should be a string or a list of them."
            )
        self._matcher = StopMatcher(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def matched(self) -> str | None:
        """The stop string that was found, if any."""
        return self._matcher.matched

    @property
    def is_holding(self) -> bool:
        """Whether some of what was pushed is still held back."""
        return self._matcher.is_holding or bool(self._decoder.getstate()[0])

    def push(self, token_bytes: bytes) -> str:
        """Takes the next token and returns the text that it releases."""
        return self._matcher.push(self._decoder.decode(token_bytes))

    def flush(self) -> str:
        """Returns what was held back, once no more tokens will come."""
        return self._matcher.push(self._decoder.decode(b"", final=True)) + self._matcher.flush()
