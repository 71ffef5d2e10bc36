"""Follows one stream, and tells it as the pieces of an OpenAI choice."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from exlkit.chat.tools import CLOSE, OPEN, CallParser, Json, Style
from exlkit.generation.results import Result, TokenLogprob
from exlkit.generation.stream import Stream
from exlkit.server.errors import HttpError
from exlkit.server.requests import Order
from exlkit.text.table import TokenTable
from exlkit.util.errors import ExlkitError

_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


@dataclass(slots=True)
class Piece:
    text: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    def __init__(
        self, index: int, stream: Stream, order: Order, style: Style, table: TokenTable, echo: str
    ) -> None:
        self.index, self.stream = index, stream
        self._order, self._table, self._echo = order, table, echo
        self._parser = CallParser(order.functions, style) if order.functions else None
        # Where the tags are special tokens, they are missing from the text.
        tags = {table.id_of(tag): tag for tag in (OPEN, CLOSE) if self._parser}
        shows_all = order.options.get("decode_special_tokens")
        self._hidden_tags = {
            n: tag for n, tag in tags.items() if n in table.special_ids and not shows_all
        }
        self._calls_made = self._calls_told = self._text_offset = 0
        self._has_role = False

    @property
    def result(self) -> Result:
        return self.stream.result

    async def pieces(self) -> AsyncIterator[Piece]:
        if self._echo:
            yield Piece(self._echo)
        try:
            async for chunk in self.stream:
                tags = "".join(self._hidden_tags.get(token, "") for token in chunk.token_ids)
                piece = self._parse(chunk.text + tags, is_last=False)
                piece.logprobs = chunk.logprobs or []
                if piece.text or piece.calls or piece.logprobs:
                    yield piece
        except ExlkitError as error:
            raise HttpError(500, str(error)) from error
        last, reason = self._parse("", is_last=True), _REASONS.get(self.result.finish_reason)
        if self._has_enough_calls or (self._calls_made and reason == "stop"):
            reason = "tool_calls"
        if reason is None:
            raise HttpError(503, "The server is shutting down.")
        last.finish_reason = reason
        yield last

    @property
    def _has_enough_calls(self) -> bool:
        return self._calls_made > 0 and not self._order.allows_parallel_calls

    def _parse(self, text: str, is_last: bool) -> Piece:
        piece = Piece()
        for part in self._parser.push(text, is_last) if self._parser else [text]:
            if self._has_enough_calls:
                break
            if isinstance(part, str):
                piece.text += part
            else:
                piece.calls.append(part)
                self._calls_made += 1
        if self._has_enough_calls:
            self.stream.cancel()
        return piece

    def as_json(self, piece: Piece) -> Json:
        """The next entry of `choices`: a delta when streaming, and otherwise the whole."""
        entry: Json = {"index": self.index, "finish_reason": piece.finish_reason, "logprobs": None}
        if piece.logprobs:
            entry["logprobs"] = self._logprobs(piece.logprobs)
        if not self._order.is_chat:
            return entry | {"text": piece.text}
        message: Json = {} if self._has_role else {"role": "assistant"}
        self._has_role = True
        if not self._order.streams:
            message["content"] = None if piece.calls and not piece.text else piece.text
            return entry | {
                "message": message | ({"tool_calls": piece.calls} if piece.calls else {})
            }
        if piece.text or (message and not piece.calls):
            message["content"] = piece.text
        if piece.calls:
            numbered = enumerate(piece.calls, self._calls_told)
            message["tool_calls"] = [{"index": index, **call} for index, call in numbered]
            self._calls_told += len(piece.calls)
        return entry | {"delta": message}

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json:
        def text(token: int) -> str:
            return self._table.token_bytes(token).decode(errors="backslashreplace")

        def described(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": text(token),
                "logprob": logprob,
                "bytes": list(self._table.token_bytes(token)),
            }

        if self._order.is_chat:
            content = [
                described(one.token_id, one.logprob)
                | {"top_logprobs": [described(*pair) for pair in one.top.items()]}
                for one in logprobs
            ]
            return {"content": content}
        offsets = []
        for one in logprobs:
            offsets.append(self._text_offset)
            # Each character has one byte that is not 10xxxxxx, wherever tokens divide it.
            self._text_offset += sum(
                byte >> 6 != 2 for byte in self._table.token_bytes(one.token_id)
            )
        return {
            "tokens": [text(one.token_id) for one in logprobs],
            "token_logprobs": [one.logprob for one in logprobs],
            "top_logprobs": [{text(n): value for n, value in one.top.items()} for one in logprobs],
            "text_offset": offsets,
        }
