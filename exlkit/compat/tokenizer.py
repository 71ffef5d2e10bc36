"""exllamav2's tokenizer, over a model's own."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from exlkit.compat.tensors import Tensor, as_row, as_tensor
from exlkit.compat.unsupported import refuse_arguments
from exlkit.compat.vision import Embedding, checked_embeddings
from exlkit.model import Model

_CACHED_STRINGS = 100


class Tokenizer:
    """`ExLlamaV2Tokenizer`, with its documented defaults: no BOS, and special tokens read as text.

    Each generator has one as `generator.tokenizer`.
    """

    def __init__(self, model: Model) -> None:
        tokenizer = model.tokenizer
        self._tokenizer = tokenizer
        self._vocab_size = model.info.vocab_size
        self._encoded_strings: dict[str, Tensor] = {}
        self._has_warned_of_special_tokens = False
        # SentencePiece puts a space before a text, which `decode` has to take off again.
        self._adds_space = tokenizer.decode(tokenizer.encode("a", add_bos=False)) == " a"

        self.bos_token_id = tokenizer.bos_token_id
        self.eos_token_id = tokenizer.eos_token_id
        if self.eos_token_id is None and model.info.eos_token_ids:
            self.eos_token_id = model.info.eos_token_ids[0]
        self.pad_token_id = tokenizer.pad_token_id or 0
        self.newline_token_id = tokenizer.encode("\n")[-1]
        self.bos_token = self._spelling(self.bos_token_id)
        self.eos_token = self._spelling(self.eos_token_id)
        self.pad_token = self._spelling(self.pad_token_id)

    def encode(
        self,
        text: str | list[str],
        add_bos: bool = False,
        add_eos: bool = False,
        encode_special_tokens: bool = False,
        return_offsets: bool = False,
        embeddings: Sequence[Embedding] | None = None,
        **unsupported: Any,
    ) -> Any:
        """Return the ids of a text with shape (1, n), or of a list of texts with one row each.

        Shorter rows are padded on the left. With `return_offsets`, the result is a pair of the ids
        and each row's negated amount of padding. The alias of each of `embeddings` becomes its ids.
        """
        refuse_arguments(unsupported)
        texts = text if isinstance(text, list) else [text]
        aliases = {embedding.text_alias: embedding for embedding in checked_embeddings(embeddings)}
        rows = [self._encode_row(item, add_bos, encode_special_tokens, aliases) for item in texts]
        if not encode_special_tokens:
            self._warn_of_special_tokens(texts)
        if add_eos and self.eos_token_id is not None:
            rows = [[*row, self.eos_token_id] for row in rows]
        width = max(map(len, rows), default=0)
        padded = [[self.pad_token_id] * (width - len(row)) + row for row in rows]
        ids = as_tensor(np.array(padded, np.int64).reshape(len(rows), width))
        if not return_offsets:
            return ids
        return ids, as_tensor(np.array([len(row) - width for row in rows], np.int32))

    def cached_encode_str(self, text: str) -> Tensor:
        """Return `encode(text)`, from a cache of recent texts."""
        if text not in self._encoded_strings:
            if len(self._encoded_strings) == _CACHED_STRINGS:
                del self._encoded_strings[next(iter(self._encoded_strings))]
            self._encoded_strings[text] = self.encode(text)
        return self._encoded_strings[text]

    def decode(self, ids: Any, decode_special_tokens: bool = False) -> Any:
        """Return a string for one row of ids, and a list of them for a batch."""
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if ids and np.ndim(ids[0]):
            return [self.decode(row, decode_special_tokens) for row in ids]
        text = self._tokenizer.decode(ids, decode_special_tokens=decode_special_tokens)
        # After a BOS, the model's own tokenizer has taken the space off already.
        if self._adds_space and ids[:1] != [self.bos_token_id]:
            return text.removeprefix(" ")
        return text

    def single_id(self, token: str) -> int | None:
        """Return the id of the one token that has this text or spelling, or None."""
        spelt_id = self._tokenizer.token_to_id(token)
        if spelt_id in self._tokenizer.special_token_ids:
            return spelt_id
        # A byte-level vocabulary spells the lone byte 0xE9 as "é", which no caller means by it.
        if spelt_id is not None and len(token) == 1 and self._all_pieces[spelt_id] == "\ufffd":
            spelt_id = None
        return self._ids_by_piece.get(token, spelt_id)

    def single_token(self, token_id: int) -> Tensor:
        """Return one id with shape (1, 1)."""
        return as_row([token_id])

    def num_tokens(self, text: str) -> int:
        """Return how many tokens `encode(text)` gives."""
        return int(self.encode(text).shape[-1])

    def get_vocab_size(self) -> int:
        return self._vocab_size

    def get_id_to_piece_list(self, include_special_tokens: bool = False) -> list[str]:
        """Return the text of each token id. A special token's is empty unless it is asked for."""
        return self._all_pieces if include_special_tokens else self._ordinary_pieces

    def get_piece_to_id_dict(self) -> dict[str, int]:
        """Return the id of each ordinary token by its text."""
        return self._ids_by_piece

    def _encode_row(
        self, text: str, add_bos: bool, special: bool, aliases: dict[str, Embedding]
    ) -> list[int]:
        parts = [text]  # text and aliases in turn
        if aliases:
            longest_first = sorted(aliases, key=len, reverse=True)
            parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
        add_bos = bool(add_bos) and self.bos_token_id is not None
        ids = self._tokenizer.encode(parts[0], add_bos=add_bos, special_tokens=bool(special))
        for alias, after in zip(parts[1::2], parts[2::2], strict=True):
            ids += aliases[alias].get_ids()
            ids += self._tokenizer.encode(after, add_bos=False, special_tokens=bool(special))
        return ids

    def _warn_of_special_tokens(self, texts: Sequence[str]) -> None:
        """exllamav2 0.3.2 encodes special tokens in any case, and some programs rely on that."""
        if self._has_warned_of_special_tokens:
            return
        if any(spelling in text for text in texts for spelling in self._special_spellings):
            self._has_warned_of_special_tokens = True
            warnings.warn(
                "A text spells a special token, which is encoded as plain text. If it is meant "
                "as that token, as in a chat prompt, pass encode_special_tokens=True.",
                stacklevel=3,
            )

    def _spelling(self, token_id: int | None) -> str | None:
        return None if token_id is None else self._tokenizer.id_to_token(token_id)

    @cached_property
    def _special_spellings(self) -> list[str]:
        spellings = map(self._spelling, self._tokenizer.special_token_ids)
        return [spelling for spelling in spellings if spelling]

    @cached_property
    def _all_pieces(self) -> list[str]:
        token_bytes = self._tokenizer.token_bytes
        return [token_bytes(token).decode(errors="replace") for token in range(self._vocab_size)]

    @cached_property
    def _ordinary_pieces(self) -> list[str]:
        special_ids = self._tokenizer.special_token_ids
        return [
            "" if token in special_ids else piece for token, piece in enumerate(self._all_pieces)
        ]

    @cached_property
    def _ids_by_piece(self) -> dict[str, int]:
        return {piece: token for token, piece in enumerate(self._ordinary_pieces) if piece}
