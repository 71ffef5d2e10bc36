"""Writes log-probabilities in the two forms of OpenAI's routes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from exlkit.generation.results import TokenLogprob
from exlkit.server.body import Json
from exlkit.text.tokenizer import Tokenizer


class LogprobWriter:
    """Writes those of one choice, whose tokens it must be given in order.

    A token's alternatives are left as a function that returns them. They are then made one token at
    a time while the JSON is written, which saves memory and lets other threads run.
    `shows_special_tokens` says whether the reply's text holds the special tokens that it generates.
    `healed_tokens` are those at the prompt's end that the reply writes again, outside its text.
    """

    def __init__(
        self, tokenizer: Tokenizer, shows_special_tokens: bool, healed_tokens: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = frozenset() if shows_special_tokens else tokenizer.special_token_ids
        self._echoed_tokens_left = 0
        self._text_offset = 0
        self._healed_characters = sum(map(self._characters, healed_tokens))

    def for_chat(self, logprobs: Sequence[TokenLogprob]) -> Json:
        return {"content": [partial(self._chat_entry, logprob) for logprob in logprobs]}

    def for_completion(self, logprobs: Sequence[TokenLogprob], first_token: int | None) -> Json:
        """`first_token` is that of an echoed prompt. Nothing predicts it, so it gets nulls."""
        tokens = [logprob.token_id for logprob in logprobs]
        nulls: list[Any] = []
        if first_token is not None:
            tokens.insert(0, first_token)
            nulls.append(None)
        return {
            "tokens": [self._text(token) for token in tokens],
            "token_logprobs": nulls + [logprob.logprob for logprob in logprobs],
            "top_logprobs": nulls + [partial(self._top_by_text, logprob) for logprob in logprobs],
            "text_offset": [self._advance_offset(token) for token in tokens],
        }

    def align(self, tokens: Sequence[int], text: str) -> None:
        """Make the offsets of an echoed prompt's tokens end where its text does.

        The tokens may begin with a BOS or a space that the text does not have.
        """
        self._text_offset = len(text) - sum(map(self._characters, tokens))
        self._echoed_tokens_left = len(tokens)

    def _chat_entry(self, logprob: TokenLogprob) -> Json:
        top = [self._describe(token, value) for token, value in logprob.top.items()]
        return self._describe(logprob.token_id, logprob.logprob) | {"top_logprobs": top}

    def _describe(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token))
        return {"token": self._text(token), "logprob": logprob, "bytes": token_bytes}

    def _top_by_text(self, logprob: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in logprob.top.items():
            top.setdefault(self._text(token), value)  # of two with one spelling, the likelier
        return top

    def _text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _advance_offset(self, token: int) -> int:
        """Return the offset in characters at which a token starts, and move past it."""
        if self._echoed_tokens_left == 0:
            self._text_offset -= self._healed_characters
            self._healed_characters = 0
        offset = max(0, self._text_offset)
        if self._echoed_tokens_left > 0 or token not in self._hidden_ids:
            self._text_offset += self._characters(token)
        self._echoed_tokens_left = max(self._echoed_tokens_left - 1, 0)
        return offset

    def _characters(self, token: int) -> int:
        # Each character has one byte that is not 10xxxxxx, wherever tokens divide it.
        return len([byte for byte in self._tokenizer.token_bytes(token) if byte >> 6 != 2])
