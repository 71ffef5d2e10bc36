"""Turns sampled tokens into a reply's text, and decides where the reply ends."""

from collections.abc import Collection, Sequence

from exlkit.generation.results import FinishReason
from exlkit.text.automaton import Automaton
from exlkit.text.streamer import StopMatcher, Utf8Decoder
from exlkit.text.tokenizer import Tokenizer

_LAST_PRIVATE_CHARACTER = 0x10FFFD


class StopConditions:
    """The option `stop`, compiled for a tokenizer. Any number of replies may share it.

    A stop string such as "<|im_start|>user" has to see a special token that the reader does not.
    Such a token goes through the matcher as a mark, one private-use character, which is then
    dropped from the text.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str | int], decode_special_tokens: bool
    ) -> None:
        special_ids = tokenizer.special_token_ids
        strings = [stop for stop in stops if isinstance(stop, str)]
        self.tokenizer = tokenizer
        self.hidden_ids = frozenset() if decode_special_tokens else special_ids
        # A string that spells exactly one special token stands for that token.
        self.token_ids = {stop for stop in stops if isinstance(stop, int)}
        self.token_ids |= special_ids & {tokenizer.token_to_id(text) for text in strings}
        self.marks: dict[int, str] = {}
        marked_strings = self._mark_hidden_tokens(strings) if strings else []
        self.automaton = Automaton(strings + marked_strings)
        self._mark_removal = dict.fromkeys(map(ord, self.marks.values()))

    def without_marks(self, text: str) -> str:
        return text.translate(self._mark_removal) if self.marks else text

    def _mark_hidden_tokens(self, strings: list[str]) -> list[str]:
        """Return copies of the strings that spell hidden tokens, with marks in their places."""
        token_of = {
            self.tokenizer.id_to_token(token) or "": token
            for token in self.hidden_ids - self.token_ids
        }
        spellings = Automaton(token_of)
        first_characters = {spelling[:1] for spelling in token_of}
        marked_strings = []
        for text in strings:
            if first_characters.isdisjoint(text):
                continue
            state = spellings.start
            characters: list[str] = []
            for character in text:
                characters.append(character)
                state = spellings.advance(state, character)
                if state.match is not None:
                    new_mark = chr(_LAST_PRIVATE_CHARACTER - len(self.marks))
                    mark = self.marks.setdefault(token_of[state.match], new_mark)
                    characters[-len(state.match) :] = mark
                    state = spellings.start
            marked_strings.append("".join(characters))
        return marked_strings


class Reply:
    """The text of one reply, built token by token.

    With `shows_ending`, the EOS or stop token that ends the reply is part of its text. No stop
    string ends it within its first `min_tokens` tokens. `boundary_ids` are hidden tokens that
    divide the text, such as the end of thinking: all that came before one is released with it.
    """

    def __init__(
        self,
        stops: StopConditions,
        eos_ids: Collection[int] = (),
        *,
        shows_ending: bool = False,
        min_tokens: int = 0,
        boundary_ids: Collection[int] = (),
    ) -> None:
        self.ending_ids = stops.token_ids.union(eos_ids)
        self._stops = stops
        self._eos_ids = eos_ids
        self._shows_ending = shows_ending
        self._min_tokens = min_tokens
        self._boundary_ids = boundary_ids
        self._token_count = 0
        self._matcher = StopMatcher(stops.automaton)
        self._decoder = Utf8Decoder()

    @property
    def is_holding(self) -> bool:
        """Whether the text of some token so far has not been released."""
        return self._matcher.is_holding or bool(self._decoder.unfinished)

    @property
    def matched(self) -> str | None:
        """The stop string that ended the reply, as the caller spelt it."""
        if self._matcher.matched is None:
            return None
        tokenizer = self._stops.tokenizer
        spellings = {
            ord(mark): tokenizer.id_to_token(token) for token, mark in self._stops.marks.items()
        }
        return self._matcher.matched.translate(spellings)

    def visible_bytes(self, token: int) -> bytes:
        """Return what the reader sees of a token, which is nothing for a hidden special one."""
        if token in self._stops.hidden_ids:
            return b""
        return self._stops.tokenizer.token_bytes(token)

    def is_ending(self, token: int, prompt_bytes: int = 0) -> bool:
        """Return whether a token ends the reply. One that only restores a healed prompt cannot."""
        if token not in self.ending_ids:
            return False
        return not prompt_bytes or len(self._stops.tokenizer.token_bytes(token)) > prompt_bytes

    def push(self, token: int, prompt_bytes: int = 0) -> tuple[str, FinishReason | None]:
        """Return the text that a token releases, and why the reply ends with it, if it does.

        The token's first `prompt_bytes` bytes are left out, since a healed prompt ended with them.
        """
        self._token_count += 1
        if self.is_ending(token, prompt_bytes):
            text, reason = self.finish("eos" if token in self._eos_ids else "stop")
            if self._shows_ending and self._matcher.matched is None:
                data = self._stops.tokenizer.token_bytes(token)[prompt_bytes:]
                text += data.decode(errors="replace")
            return text, reason
        if token in self._stops.marks:
            data = self._stops.marks[token].encode()
        elif token in self._boundary_ids:
            return self._stops.without_marks(self._matcher.flush()), None
        else:
            data = self.visible_bytes(token)[prompt_bytes:]
        can_stop = self._token_count > self._min_tokens
        text = self._matcher.push(self._decoder.decode(data), can_stop)
        return self._stops.without_marks(text), None if self._matcher.matched is None else "stop"

    def change_stops(self, stops: StopConditions) -> str:
        """Go on with other stop conditions, and return the held text that they do not need."""
        held = self._stops.without_marks(self._matcher.flush())
        self.ending_ids = stops.token_ids.union(self._eos_ids)
        self._stops = stops
        self._matcher = StopMatcher(stops.automaton)
        return self._matcher.push(held, can_stop=False)

    def finish(self, reason: FinishReason) -> tuple[str, FinishReason]:
        """Release what was held back. The reason becomes "stop" if that completes a stop string."""
        last = self._decoder.decode(b"", final=True)
        text = self._stops.without_marks(self._matcher.push(last) + self._matcher.flush())
        return text, reason if self._matcher.matched is None else "stop"
