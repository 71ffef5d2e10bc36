"""What every kind of vocabulary file offers, and the two ways in which they spell bytes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from exlkit.util.files import JsonObject

Encoder = Callable[[str], list[int]]

# SentencePiece writes a space as this character, and a single byte as <0x0A>.
SPACE_MARK = "▁"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells the bytes that Latin-1 cannot print with the characters from U+0100 on.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


@dataclass(frozen=True, slots=True, kw_only=True)
class AddedToken:
    """Text that is always one token. The last four fields mean what they do in `tokenizers`."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    @classmethod
    def read(cls, token_id: object, entry: JsonObject) -> "AddedToken":
        """Check and convert a file's entry for a token. `token_id` is unchecked JSON too."""
        special = entry.get_bool("special", False)
        return cls(
            id=JsonObject(entry.source, {"token id": token_id}).get_int("token id", least=0),
            content=entry.get_str("content"),
            special=special,
            lstrip=entry.get_bool("lstrip", False),
            rstrip=entry.get_bool("rstrip", False),
            single_word=entry.get_bool("single_word", False),
            # Early Llama files normalise <s> and </s>, which then match only after a space.
            normalized=entry.get_bool("normalized", False) and not special,
        )


class Vocabulary(Protocol):
    """The contents of one vocabulary file, before the tokenizer's other files add to it."""

    source: str  # The file's path, for messages.
    ids: dict[str, int]  # The id of each piece, by its spelling.
    added: list[AddedToken]
    bos: str | None  # The token that this file would put before a text.
    adds_space: bool  # Whether encoding puts a space before a text.

    def piece_bytes(self, piece: str) -> bytes:
        """Return the bytes that a spelling stands for."""

    def encoder(self, added: Sequence[AddedToken]) -> Encoder:
        """Return an encoder that has exactly these added tokens, and adds no BOS or EOS."""


def any_of(literals: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches and captures any of the literals, preferring the longest."""
    if not literals:
        return re.compile("((?!))")  # This never matches.
    longest_first = sorted(literals, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


def sentencepiece_bytes(piece: str) -> bytes:
    """Return the bytes of a piece that is spelt in SentencePiece's way."""
    single_byte = _BYTE_PIECE.fullmatch(piece)
    if single_byte:
        return bytes.fromhex(single_byte[1])
    return piece.replace(SPACE_MARK, " ").encode(errors="replace")


def byte_level_bytes(piece: str) -> bytes:
    """Return the bytes of a piece of byte-level BPE, in which each character is one byte."""
    try:
        return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # Some vocabularies also hold pieces of plain text.
        return piece.encode(errors="replace")
