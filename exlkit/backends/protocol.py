"""The contract between the engine and a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Span:
    """Some consecutive tokens of one sequence."""

    tokens: Sequence[int]  # written at cache positions start, start + 1, ...
    start: int  # earlier positions are valid, later ones are not
    pages: Sequence[int]  # this sequence's page table
    logits: int  # rows wanted, for the last tokens
    # Indexes into `tokens`, and the rows that replace their embeddings.
    embeddings: tuple[NDArray[np.intp], NDArray[np.float32]] | None = None
    # [token, RoPE pair], where M-RoPE makes them differ from the cache positions.
    positions: NDArray[np.int32] | None = None

    def part(self, first: int, end: int, logits: int) -> "Span":
        embeddings = None
        if self.embeddings is not None:
            indexes, rows = self.embeddings
            inside = (first <= indexes) & (indexes < end)
            embeddings = (indexes[inside] - first, rows[inside]) if inside.any() else None
        positions = None if self.positions is None else self.positions[first:end]
        tokens = self.tokens[first:end]
        return Span(tokens, self.start + first, self.pages, logits, embeddings, positions)


@dataclass(frozen=True, slots=True, kw_only=True)
class EncodedImage:
    key: int  # of its pixels; negative, and so never a token id
    rows: NDArray[np.float32]  # [image tokens, hidden size]
    text: str  # what stands for it in a prompt
    grid: tuple[int, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    page_size: int
    pages: int
    max_spans: int  # in one call
    max_tokens: int  # in one call
    vocab_size: int


class Backend(Protocol):
    """Keeps no state for a sequence. It is called from one thread at a time."""

    limits: Limits
    description: str
    weight_bytes: int  # read for every pass
    cache_bytes: int

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The wanted rows of all spans in order, in a new array, once the work is done."""

    def copy(self, source: int, target: int, count: int) -> None:
        """Copies the first `count` positions of a page to another."""

    def close(self) -> None: ...
