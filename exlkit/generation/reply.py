"""Turns sampled tokens into a reply's text, and decides where the reply ends."""

from collections.abc import Collection

from exlkit.generation.options import Options
from exlkit.generation.results import FinishReason
from exlkit.text.streamer import TokenStreamer
from exlkit.text.table import TokenTable

_LAST_PRIVATE_CHARACTER = 0x10FFFD


class Reply:
    def __init__(
        self, table: TokenTable, eos_ids: Collection[int], options: Options, shows_last: bool = True
    ) -> None:
        self._table = table
        self._eos_ids = frozenset(() if options.ignore_eos else eos_ids)
        self._hidden = frozenset(() if options.decode_special_tokens else table.special_ids)
        self._shows_last = shows_last and options.decode_special_tokens
        stops = options.stops
        texts = [stop for stop in stops if isinstance(stop, str)]
        self._stop_ids = {stop for stop in stops if isinstance(stop, int)}
        self._stop_ids |= table.special_ids & {table.id_of(text) for text in texts}

        # A stop such as "<|im_start|>user" must see a token that the reader does not. That token
        # passes through the streamer as one private character, which is then dropped.
        self._marks: dict[int, str] = {}
        everything, marked = "\0".join(texts), texts
        for token in self._hidden - self._stop_ids if texts else ():
            if (spelling := table.spelling(token)) and spelling in everything:
                mark = self._marks[token] = chr(_LAST_PRIVATE_CHARACTER - len(self._marks))
                marked = [text.replace(spelling, mark) for text in marked]
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._streamer = TokenStreamer({*texts, *marked})

    @property
    def is_holding(self) -> bool:
        return self._streamer.is_holding

    def ends_at(self, token: int) -> bool:
        return token in self._eos_ids or token in self._stop_ids

    def bytes_of(self, token: int) -> bytes:
        """What the reader sees of a token."""
        return b"" if token in self._hidden else self._table.token_bytes(token)

    def push(self, token: int, skip: int = 0) -> tuple[str, FinishReason | None]:
        """The text that this token releases, and why the reply ends with it, if it does.

        The token's first `skip` bytes belong to the prompt.
        """
        if self.ends_at(token):
            text, reason = self.finish("eos" if token in self._eos_ids else "stop")
            if self._shows_last and self._streamer.matched is None:
                text += self._table.token_bytes(token).decode(errors="replace")
            return text, reason
        data = self._marks[token].encode() if token in self._marks else self.bytes_of(token)[skip:]
        text = self._streamer.push(data).translate(self._unmark)
        return text, None if self._streamer.matched is None else "stop"

    def finish(self, reason: FinishReason) -> tuple[str, FinishReason]:
        """Releases what was held back."""
        text = self._streamer.flush().translate(self._unmark)
        return text, reason if self._streamer.matched is None else "stop"
