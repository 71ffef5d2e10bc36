"""Encodes text in which some added tokens are to be read as ordinary characters."""

import dataclasses
import secrets
from collections.abc import Iterable
from functools import cached_property

from exlkit.text.table import TokenTable
from exlkit.text.vocabularies import Encoder, any_of

# Above every real id: marks a control token that was asked for by its alias.
_ALIASED = 1 << 32


class LiteralEncoder:
    """Knows the `controls` only by aliases that no text can hold.

    Encoding the stretches between control tokens apart would be simpler, but a tokenizer treats
    the start of a text, and the spaces around an added token, specially.
    """

    def __init__(self, table: TokenTable, controls: Iterable[str]) -> None:
        self._table = table
        self._controls = frozenset(controls)
        self.pattern = any_of(sorted(self._controls))
        # Digits alone, which pass through a template's filters unchanged.
        self.nonce = str(10**30 + secrets.randbelow(10**30))

    def alias(self, spelling: str) -> str:
        return f"<{self.nonce}:{self._table.id_of(spelling)}>"

    def encode(self, text: str) -> list[int]:
        return [token for found in self._encoder(text) for token in self._resolve(found)]

    @cached_property
    def _encoder(self) -> Encoder:
        return self._table.vocabulary.encoder(
            [
                dataclasses.replace(
                    one, id=one.id + _ALIASED, content=self.alias(spelling), normalized=False
                )
                if spelling in self._controls
                else one
                for spelling, one in self._table.added.items()
            ]
        )

    def _resolve(self, token: int) -> list[int]:
        if token >= _ALIASED:
            return [token - _ALIASED]
        spelling = self._table.spelling(token)
        if spelling not in self._controls or spelling == self._table.named.get("unk_token"):
            return [token]
        # The vocabulary proper can hold a control token too, and reach it from plain text.
        data = self._table.token_bytes(token)
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes] or [token]

    @cached_property
    def _single_bytes(self) -> dict[int, int]:
        return {data[0]: token for token, data in self._table.all_bytes.items() if len(data) == 1}
