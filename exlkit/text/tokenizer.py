"""The tokenizer that users see."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from exlkit.text.literal import LiteralEncoder
from exlkit.text.table import TokenTable
from exlkit.util.errors import RequestError, short_repr
from exlkit.util.keywords import is_integer


class Tokenizer:
    """Turns text into token ids and back. `Model.tokenizer` and `load_tokenizer` give one."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._bytes_by_id: dict[int, bytes] = {}  # a cache for `token_bytes`

    def encode(
        self, text: str, add_bos: bool | None = None, special_tokens: bool = True
    ) -> list[int]:
        """Return the token ids of raw text. No EOS is ever added.

        `add_bos` says whether to put a BOS first, and None follows the model's own files. Text that
        already starts with a BOS never gets a second one. With `special_tokens=False`, the spelling
        of a special token such as `</s>` is encoded as ordinary characters.

        Raises `RequestError` if the text is not valid Unicode, or if `add_bos` is True and the
        model has no BOS.
        """
        if not isinstance(special_tokens, bool):
            raise RequestError(
                f"special_tokens is {short_repr(special_tokens)}, and should be True or False."
            )
        bos_id = self._bos_to_add(add_bos)
        encode = self._table.encode if special_tokens else self._literal_encoder.encode
        token_ids = encode(checked_text(text))
        if bos_id is None or token_ids[:1] == [bos_id]:
            return token_ids
        return [bos_id, *token_ids]

    def decode(self, token_ids: Iterable[int], *, decode_special_tokens: bool = False) -> str:
        """Return the text of some token ids, without special tokens unless they are asked for.

        Bytes that are not UTF-8 become U+FFFD. If the ids start with a BOS, the space that some
        tokenizers put before a text is taken off again. Raises `RequestError` for a bad id.
        """
        ids = list(token_ids) if isinstance(token_ids, Iterable) else None
        if ids is None or not all(map(_is_token_id, ids)):
            found = short_repr(token_ids if ids is None else ids)
            raise RequestError(f"token_ids is {found}, and should be a list of token ids.")
        hidden_ids = frozenset() if decode_special_tokens else self._table.special_ids
        data = b"".join(self._table.token_bytes(token) for token in ids if token not in hidden_ids)
        text = data.decode(errors="replace")
        if ids[:1] == [self._table.bos_id] and self._table.vocabulary.adds_space:
            return text.removeprefix(" ")
        return text

    def token_bytes(self, id: int) -> bytes:
        """Return the bytes that one token stands for, which may be part of a UTF-8 character.

        A special token gives its spelling. An id that the tokenizer does not define, as in a padded
        vocabulary, gives no bytes. Raises `RequestError` unless `id` is a whole number from 0.
        """
        # True and 1.0 would find the entry of 1.
        if type(id) is int and id in self._bytes_by_id:
            return self._bytes_by_id[id]
        data = self._table.token_bytes(_checked_id(id))
        if data:  # undefined ids would let the cache grow without limit
            self._bytes_by_id[id] = data
        return data

    def token_to_id(self, token: str) -> int | None:
        """Return the id of a token as the vocabulary spells it, or None if there is none."""
        if not isinstance(token, str):
            raise RequestError(f"token is {short_repr(token)}, and should be a string.")
        return self._table.id_of(token)

    def id_to_token(self, id: int) -> str | None:
        """Return a token as the vocabulary spells it, such as `▁the`, or None if undefined."""
        return self._table.spelling(_checked_id(id))

    @property
    def special_token_ids(self) -> frozenset[int]:
        """The ids of the tokens that `decode` leaves out."""
        return self._table.special_ids

    @property
    def bos_token_id(self) -> int | None:
        """The id of the BOS that the tokenizer's files name, if they name one."""
        return self._table.bos_id

    @property
    def eos_token_id(self) -> int | None:
        """The id of the EOS that the tokenizer's files name. Other ids may end a reply too."""
        return self._named_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        """The id of the padding token that the tokenizer's files name, if they name one."""
        return self._named_id("pad_token")

    def _named_id(self, role: str) -> int | None:
        spelling = self._table.named.get(role)
        return None if spelling is None else self._table.id_of(spelling)

    def _bos_to_add(self, add_bos: bool | None) -> int | None:
        if add_bos is None:
            return self._table.prefix_id
        if not isinstance(add_bos, bool):
            raise RequestError(
                f"add_bos is {short_repr(add_bos)}, and should be True, False or None."
            )
        if not add_bos:
            return None
        if self._table.prefix_id is not None:
            return self._table.prefix_id
        if self._table.bos_id is None:
            raise RequestError("add_bos is True, and this model has no BOS token. Leave it out.")
        return self._table.bos_id

    @cached_property
    def _literal_encoder(self) -> LiteralEncoder:
        special = [spelling for spelling, token in self._table.added.items() if token.special]
        return LiteralEncoder(self._table, special)


def checked_text(text: object) -> str:
    """Return `text`, or raise `RequestError` unless it is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise RequestError(f"The text to encode should be a string, but is {short_repr(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt is not valid Unicode: character {error.start} is "
            f"{text[error.start]!a}. Pass it as UTF-8."
        ) from None
    return text


def _checked_id(id: int) -> int:
    if not _is_token_id(id):
        raise RequestError(f"id is {short_repr(id)}, and should be a token id.")
    return id


def _is_token_id(value: Any) -> bool:
    return is_integer(value) and value >= 0
