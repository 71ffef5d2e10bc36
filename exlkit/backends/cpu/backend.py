"""The backend protocol on the CPU."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu.embedding import EmbeddingInFile, EmbeddingInMemory
from exlkit.backends.cpu.machine import default_threads, instruction_set, start_runtime
from exlkit.backends.protocol import Limits, Span
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.folder import Checkpoint
from exlkit.families.decoder import EMBEDDING, HEAD
from exlkit.families.rope import Frequencies
from exlkit.util.errors import BackendError
from exlkit.util.progress import ShowProgress, tracked

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

MAX_TOKENS = 256
MAX_SPANS = 64


class CpuBackend:
    """Runs a checkpoint on exlkit's own kernels.

    Args:
        frequencies: One RoPE table for each of the checkpoint's RoPEs.
        adapters: LoRA adapters, by the names that spans give them.
        threads: None takes one for each physical core.
        quantize_head: Whether to round a quantised model's float head to 8 bits.
        layers: Load only this many of the first layers, and no head. Call `hidden_states` then,
            in place of `forward`.
        runtime: Another backend's pool of as many threads, to use in place of a new one.

    Raises:
        BackendError: The extension is missing, memory runs out, or the model is beyond its limits.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        frequencies: Sequence[Frequencies],
        *,
        adapters: Mapping[str, Adapter],
        cache_tokens: int,
        cache_bits: int,
        threads: int | None,
        quantize_head: bool,
        progress: ShowProgress,
        layers: int | None = None,
        runtime: "Runtime | None" = None,
    ) -> None:
        threads = threads or default_threads()
        self.runtime = runtime or start_runtime(threads)
        # Only now is the extension known to exist.
        from exlkit.backends.cpu._native import PAGE_SIZE, Program
        from exlkit.backends.cpu.builder import ProgramBuilder
        from exlkit.backends.cpu.matrices import MatrixLoader

        decoder = checkpoint.decoder
        weights = checkpoint.weights
        self.limits = Limits(
            page_size=PAGE_SIZE,
            pages=math.ceil(cache_tokens / PAGE_SIZE),
            max_spans=MAX_SPANS,
            max_tokens=MAX_TOKENS,
            vocab_size=decoder.vocab_size,
        )
        self._adapter_numbers = {name: number for number, name in enumerate(adapters)}
        self._embedding_scale = decoder.embedding_scale
        self._has_head = layers is None
        layer_count = len(decoder.layers) if layers is None else layers
        stored_head = weights.linears[HEAD]
        only_head_is_float = stored_head.format == "float" and weights.format != "float"
        rounds_head = self._has_head and quantize_head and only_head_is_float

        try:
            self._program = Program(
                self.runtime,
                max_rows=MAX_TOKENS,
                pages=self.limits.pages,
                layers=layer_count,
                heads=decoder.heads,
                kv_heads=decoder.kv_heads,
                head_dim=decoder.head_dim,
                cache_bits=cache_bits,
            )
            loader = MatrixLoader(self.runtime, weights, list(adapters.values()))
            builder = ProgramBuilder(self._program, decoder, weights, loader, frequencies)
            # The largest tensor goes first, while the memory that reading it needs is still free.
            head = loader.load(decoder.head, as_int8=rounds_head) if self._has_head else None
            for index in tracked(range(layer_count), "Loading", progress):
                builder.add_layer(index, feeds_head=self._has_head and index == layer_count - 1)
            if head is None:
                builder.finish_without_head()
            else:
                builder.add_head(head)
            self._embedding: EmbeddingInFile | EmbeddingInMemory
            if self._has_head and stored_head.module == EMBEDDING:
                self._embedding = EmbeddingInFile(weights.tensors)
            else:
                self._embedding = EmbeddingInMemory(weights)
        except MemoryError:
            raise BackendError(
                f"There is not enough memory for {checkpoint.folder} with a cache of "
                f"{cache_tokens:,} tokens. Lower context and cache_tokens, or use fewer bits."
            ) from None
        except ValueError as error:
            raise BackendError(
                f"The CPU backend cannot run {checkpoint.folder}: {error}."
            ) from None

        self.weight_bytes = builder.weight_bytes
        self.cache_bytes = self._program.cache_bytes
        self.description = _describe(threads, rounds_head, cache_bits)

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Return the logits that the spans want, in order."""
        assert self._has_head
        return self._run(spans)

    def hidden_states(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Return every token's hidden state after the last layer that was loaded."""
        assert not self._has_head
        return self._run(spans)

    def copy(self, source: int, target: int, count: int) -> None:
        """Copy one page to another, with all its positions whatever the `count`."""
        self._program.copy(source, target)

    def close(self) -> None:
        """Free the weights and the cache, and stop the threads."""
        del self._program, self._embedding, self.runtime

    def _run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        described = []
        for span in spans:
            adapter = -1 if span.adapter is None else self._adapter_numbers[span.adapter]
            described.append((len(span.tokens), span.start, span.logits, span.pages, adapter))
        return self._program.run(self._embed(spans), described, _rope_positions(spans))

    def _embed(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Return the input of the first layer. An image's rows are taken as they are, unscaled."""
        rows = self._embedding.rows([token for span in spans for token in span.tokens])
        if self._embedding_scale != 1:
            rows *= self._embedding_scale
        first_row = 0
        for span in spans:
            if span.embeddings is not None:
                indexes, replacements = span.embeddings
                rows[first_row + indexes] = replacements
            first_row += len(span.tokens)
        return rows


def _rope_positions(spans: Sequence[Span]) -> NDArray[np.int32] | None:
    """Return [token, RoPE pair] for the whole batch, or None if no span has its own positions."""
    pairs = next((span.positions.shape[1] for span in spans if span.positions is not None), None)
    if pairs is None:
        return None
    parts: list[NDArray[np.int32]] = []
    for span in spans:
        if span.positions is None:
            in_cache = np.arange(span.start, span.start + len(span.tokens), dtype=np.int32)
            parts.append(np.repeat(in_cache[:, None], pairs, axis=1))
        else:
            parts.append(span.positions)
    return np.ascontiguousarray(np.concatenate(parts), np.int32)


def _describe(threads: int, rounds_head: bool, cache_bits: int) -> str:
    notes = [instruction_set(), "1 thread" if threads == 1 else f"{threads} threads"]
    if rounds_head:
        notes.append("head rounded to 8 bits")
    if cache_bits != 16:
        notes.append(f"{cache_bits}-bit cache")
    return f"cpu ({', '.join(notes)})"
