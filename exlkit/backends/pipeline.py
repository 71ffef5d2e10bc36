"""Runs a model's first layers on the CPU, and the rest with the head on another backend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.protocol import Backend, Span

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime


class PipelineBackend:
    """The backend protocol over two backends, each of which caches its own layers.

    `first` has no head. `last` has no embedding, and is given every token's hidden state in its
    place. The engine sees the pages of `last`, each of which is several pages of `first`.
    """

    def __init__(self, first: CpuBackend, last: Backend, description: str) -> None:
        self._first = first
        self._last = last
        self._subpages = last.limits.page_size // first.limits.page_size
        assert first.limits.pages == last.limits.pages * self._subpages
        # The CPU's layers take most of a prompt's time, so its chunks are short enough to cancel.
        least_chunk = min(last.limits.min_chunk_tokens, first.limits.max_tokens)
        self.limits = replace(last.limits, min_chunk_tokens=least_chunk)
        self.description = description
        self.weight_bytes = first.weight_bytes + last.weight_bytes
        self.cache_bytes = first.cache_bytes + last.cache_bytes
        self.runtime: Runtime | None = first.runtime

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Run the spans through both backends, and return their wanted logits in order."""
        states = np.concatenate([self._first.hidden_states(call) for call in self._calls(spans)])
        continued = []
        first_row = 0
        for span in spans:
            count = len(span.tokens)
            rows = states[first_row : first_row + count]
            continued.append(replace(span, embeddings=(np.arange(count), rows)))
            first_row += count
        return self._last.forward(continued)

    def copy(self, source: int, target: int, count: int) -> None:
        """Copy the first `count` positions of a page in both caches."""
        self._last.copy(source, target, count)
        size = self._first.limits.page_size
        for index, start in enumerate(range(0, count, size)):
            source_page = source * self._subpages + index
            target_page = target * self._subpages + index
            self._first.copy(source_page, target_page, min(size, count - start))

    def close(self) -> None:
        """Close both backends."""
        self.runtime = None
        try:
            self._first.close()
        finally:
            self._last.close()

    def _calls(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """Cut the spans, in order, into calls within the first backend's limits, on its pages."""
        limits = self._first.limits
        call: list[Span] = []
        room = limits.max_tokens
        for span in spans:
            pages = [
                page * self._subpages + index
                for page in span.pages
                for index in range(self._subpages)
            ]
            done = 0
            while done < len(span.tokens):
                if room == 0 or len(call) == limits.max_spans:
                    yield call
                    call = []
                    room = limits.max_tokens
                end = min(len(span.tokens), done + room)
                call.append(replace(span.part(done, end, logits=0), pages=pages))
                room -= end - done
                done = end
        yield call
