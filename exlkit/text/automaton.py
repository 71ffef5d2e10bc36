"""Finds any of several strings in a text, one character at a time (Aho-Corasick)."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False, repr=False)
class State:
    """The longest end of the text so far that is also the start of some pattern."""

    length: int  # in characters
    patterns: range  # the indexes of the sorted patterns that start this way
    fallback: "State | None"  # the next shorter end that starts a pattern; None for the empty one
    match: str | None  # the longest pattern that the text ends with
    children: dict[str, "State"] = field(default_factory=dict)


class Automaton:
    """Matches a set of patterns in time linear in the patterns and the text.

    A state is built only when a text first reaches it, so a huge pattern costs nothing until a text
    really follows it. The caller keeps the current state, so any number of texts and threads may
    share one automaton. Empty patterns are ignored.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = sorted(set(patterns) - {""})
        self.start = State(0, range(len(self._patterns)), None, None)

    def advance(self, state: State, character: str) -> State:
        """Return the state after one more character."""
        # Go through ever shorter ends of the text, until one has this step built already.
        unbuilt: list[tuple[State, range]] = []
        parent: State | None = state
        while parent is not None and character not in parent.children:
            patterns = self._patterns_after(parent, character)
            if patterns:
                unbuilt.append((parent, patterns))
            parent = parent.fallback
        result = self.start if parent is None else parent.children[character]

        # The shortest is built first, because each is the fallback of the next.
        for parent, patterns in reversed(unbuilt):
            length = parent.length + 1
            shortest = self._patterns[patterns.start]
            match = shortest if len(shortest) == length else result.match
            result = State(length, patterns, result, match)
            parent.children[character] = result
        return result

    def occurs_in(self, text: str) -> bool:
        """Return whether a text contains any of the patterns."""
        state = self.start
        for character in text:
            state = self.advance(state, character)
            if state.match is not None:
                return True
        return False

    def _patterns_after(self, state: State, character: str) -> range:
        """Return those of a state's patterns that go on with this character."""

        def next_character(pattern: str) -> str:
            return pattern[state.length : state.length + 1]

        end = state.patterns.stop
        first = bisect_left(
            self._patterns, character, state.patterns.start, end, key=next_character
        )
        return range(first, bisect_right(self._patterns, character, first, end, key=next_character))
