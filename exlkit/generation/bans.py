"""Holds back tokens that may be the start of a banned string, and says when to take them back."""

from collections.abc import Iterable
from typing import NamedTuple

from exlkit.text.automaton import Automaton, State
from exlkit.text.streamer import Utf8Decoder


def banned_automaton(banned_strings: Iterable[str]) -> Automaton:
    """Return the automaton that a `BanGuard` needs, which matches without regard to case."""
    return Automaton(text.casefold() for text in banned_strings)


class _Boundary(NamedTuple):
    """The place after a token."""

    state: State
    characters: int  # of the reply up to here, after case folding
    unfinished: bytes  # the first bytes of a character that a later token completes


class BanGuard:
    """Watches one reply for banned strings."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        # The place after the last token that was released, and then after each held token.
        self._boundaries = [_Boundary(automaton.start, 0, b"")]

    def push(self, data: bytes) -> tuple[int, int]:
        """Take a token. Return how many held tokens are now safe, and how many must be undone."""
        state, characters, unfinished = self._boundaries[-1]
        decoder = Utf8Decoder()
        for character in decoder.decode(unfinished + data).casefold():
            state = self._automaton.advance(state, character)
            characters += 1
            if state.match is not None:
                kept = self._tokens_before(characters - len(state.match))
                undone = len(self._boundaries) - kept
                del self._boundaries[kept + 1 :]
                return 0, undone
        self._boundaries.append(_Boundary(state, characters, decoder.unfinished))
        safe = self._tokens_before(characters - state.length)
        del self._boundaries[:safe]
        return safe, 0

    def _tokens_before(self, position: int) -> int:
        """Count the held tokens that end at or before a position, and not within a character.

        After a rewind, a banned string can turn out to begin in released text. That gives 0.
        """
        count = 0
        for index, boundary in enumerate(self._boundaries):
            if boundary.characters > position:
                break
            if not boundary.unfinished:
                count = index
        return count
