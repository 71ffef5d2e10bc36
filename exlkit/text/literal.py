"""Encodes text in which some added tokens are to be read as ordinary characters."""

import dataclasses
import secrets
from collections.abc import Iterable
from functools import cached_property

from exlkit.text.table import TokenTable
from exlkit.text.vocabularies import Encoder, any_of

# This is above every real id. Added to one, it marks a control token that came from its alias.
_ALIAS_OFFSET = 1 << 32


class LiteralEncoder:
    """An encoder that treats the spellings of control tokens as plain text.

    A caller that does want a control token writes its `alias`, which holds a random number that no
    user can know. Encoding the text between control tokens piece by piece would be simpler, but a
    tokenizer treats the start of a text, and the spaces around an added token, specially.
    """

    def __init__(self, table: TokenTable, controls: Iterable[str]) -> None:
        self._table = table
        self._controls = frozenset(controls)
        self.pattern = any_of(sorted(self._controls))
        # It has only digits, which pass through a template's filters unchanged.
        self.nonce = str(10**30 + secrets.randbelow(10**30))

    def alias(self, spelling: str) -> str:
        """Return the text that `encode` turns into the control token with this spelling."""
        return f"<{self.nonce}:{self._table.id_of(spelling)}>"

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, in which only aliases give control tokens. No BOS is added."""
        token_ids = []
        for token_id in self._encoder(text):
            if token_id >= _ALIAS_OFFSET:
                token_ids.append(token_id - _ALIAS_OFFSET)
            else:
                token_ids += self._as_plain_tokens(token_id)
        return token_ids

    @cached_property
    def _encoder(self) -> Encoder:
        added = []
        for spelling, token in self._table.added.items():
            if spelling in self._controls:
                alias_id = token.id + _ALIAS_OFFSET
                alias = self.alias(spelling)
                token = dataclasses.replace(token, id=alias_id, content=alias, normalized=False)
            added.append(token)
        return self._table.vocabulary.encoder(added)

    def _as_plain_tokens(self, token_id: int) -> list[int]:
        """Return a token itself, or a token for each byte if it is a control token.

        The base vocabulary can hold a control token too, so merges can reach one from plain text.
        """
        spelling = self._table.spelling(token_id)
        if spelling not in self._controls or spelling == self._table.named.get("unk_token"):
            return [token_id]
        data = self._table.token_bytes(token_id)
        byte_ids = [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]
        return byte_ids if byte_ids else [token_id]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The id of the token for each single byte."""
        pieces = self._table.all_bytes.items()
        return {data[0]: token_id for token_id, data in pieces if len(data) == 1}
