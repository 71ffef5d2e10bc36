"""exllamav2's tokenizer."""

from typing import Any

import numpy as np

from exlkit.compat.tensors import as_row
from exlkit.model import Model
from exlkit.text.literal import LiteralEncoder
from exlkit.text.tokenizer import checked_text
from exlkit.util.errors import ExlkitError, short_repr


class Tokenizer:
    """`ExLlamaV2Tokenizer`, with its defaults: no BOS, and special tokens read as plain text."""

    def __init__(self, model: Model) -> None:
        self._model, self._table = model, model.tokenizer._table
        special = [self._table.spelling(token) or "" for token in self._table.special_ids]
        self._plain = LiteralEncoder(self._table, special)
        named = self._table.id_of(self._table.named.get("eos_token", ""))
        self.bos_token_id = self._table.bos_id
        self.eos_token_id = next(iter(model.info.eos_token_ids), None) if named is None else named
        self.pad_token_id = self._table.id_of(self._table.named.get("pad_token", "")) or 0
        self.newline_token_id = self._table.encode("\n")[-1]
        self.bos_token, self.eos_token = (
            None if token is None else self._table.spelling(token)
            for token in (self.bos_token_id, self.eos_token_id)
        )

    def encode(
        self,
        text: str,
        add_bos: bool = False,
        add_eos: bool = False,
        encode_special_tokens: bool = False,
    ) -> Any:
        """Shape (1, n)."""
        encode = self._table.encode if encode_special_tokens else self._plain.encode
        ids = encode(checked_text(text))
        if add_bos and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        if add_eos and self.eos_token_id is not None:
            ids.append(self.eos_token_id)
        return as_row(ids)

    def decode(self, ids: Any, decode_special_tokens: bool = False) -> Any:
        """A string for one row of ids, and a list of them for a batch."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if ids and np.ndim(ids[0]):
            return [self.decode(row, decode_special_tokens) for row in ids]
        text = self._model.tokenizer.decode(ids, decode_special_tokens=decode_special_tokens)
        opens_with_space = self._table.vocabulary.adds_space and ids[:1] != [self.bos_token_id]
        return text.removeprefix(" ") if opens_with_space else text

    def single_id(self, token: str) -> int:
        if (found := self._table.id_of(token)) is None:
            raise ExlkitError(f"{short_repr(token)} is not one token of this model.")
        return found

    def single_token(self, token_id: int) -> Any:
        return as_row([token_id])

    def num_tokens(self, text: str) -> int:
        return int(self.encode(text).shape[-1])

    def get_vocab_size(self) -> int:
        return self._model.info.vocab_size
