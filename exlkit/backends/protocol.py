"""The contract between the engine and a backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime


# Nothing changes a span. It is not frozen, since that would slow down making one for each token.
@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, for a backend to compute."""

    tokens: Sequence[int]  # written at cache positions start, start + 1, ...
    start: int  # earlier positions are valid, later ones are not
    pages: Sequence[int]  # this sequence's page table
    logits: int  # rows wanted, for the last tokens
    # Indexes into `tokens`, and the rows that replace their embeddings.
    embeddings: tuple[NDArray[np.intp], NDArray[np.float32]] | None = None
    # [token, RoPE pair], where M-RoPE makes them differ from the cache positions.
    positions: NDArray[np.int32] | None = None
    # The name of the LoRA adapter to apply, of those that the backend was loaded with.
    adapter: str | None = None

    def part(self, first: int, end: int, logits: int) -> "Span":
        """Return the span of `tokens[first:end]`, which wants `logits` rows."""
        embeddings = None
        if self.embeddings is not None:
            indexes, rows = self.embeddings
            inside = (first <= indexes) & (indexes < end)
            embeddings = (indexes[inside] - first, rows[inside]) if inside.any() else None
        positions = None if self.positions is None else self.positions[first:end]
        return replace(
            self,
            tokens=self.tokens[first:end],
            start=self.start + first,
            logits=logits,
            embeddings=embeddings,
            positions=positions,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class EncodedImage:
    """The embeddings that a vision tower made of one image or video."""

    key: int  # of its pixels; negative, and so never a token id
    rows: NDArray[np.float32]  # [image tokens, hidden size]
    text: str  # what stands for it in a prompt
    grid: tuple[int, int]
    # A video's rows are one grid after another, and this is M-RoPE's time for each of them.
    times: tuple[int, ...] = (0,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What a backend can take, which the scheduler keeps within."""

    page_size: int
    pages: int
    max_spans: int  # in one call
    max_tokens: int  # in one call
    vocab_size: int
    # The engine cuts prompts no shorter than this, however long a pass takes. A backend raises it
    # where a pass has a fixed cost, which shorter chunks would only pay more often.
    min_chunk_tokens: int = 32


class Backend(Protocol):
    """Turns tokens into logits, over a paged cache.

    It keeps no state for a sequence, and is called from one thread at a time.
    """

    limits: Limits
    description: str
    weight_bytes: int  # read for every pass
    cache_bytes: int

    @property
    def runtime(self) -> "Runtime | None":
        """The backend's CPU threads, if it has any. The sampler uses them between passes."""

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Run the spans, and return their wanted logits in order, in a new array.

        No span may attend to a position that another one writes.
        """

    def copy(self, source: int, target: int, count: int) -> None:
        """Copy at least the first `count` positions of one page to another."""

    def close(self) -> None:
        """Free the weights and the cache."""
