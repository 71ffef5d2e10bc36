"""The backend protocol on the CPU."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu.machine import default_threads, instruction_set, start_runtime
from exlkit.backends.protocol import Limits, Span
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.tensors import to_float32
from exlkit.families.architecture import HEAD
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress, tracked

MAX_TOKENS = 256
MAX_SPANS = 64


class CpuBackend:
    def __init__(
        self,
        checkpoint: Checkpoint,
        frequencies: tuple[NDArray[np.float64], float],
        *,
        cache_tokens: int,
        threads: int | None,
        quantize_head: bool,
        progress: ShowProgress,
    ) -> None:
        threads = threads or default_threads()
        runtime = start_runtime(threads)
        # Only now is the extension known to exist.
        from exlkit.backends.cpu._native import PAGE_SIZE, Program
        from exlkit.backends.cpu.decoder import DecoderBuilder

        shape, weights = checkpoint.architecture, checkpoint.weights
        self.limits = Limits(
            page_size=PAGE_SIZE,
            pages=-(-cache_tokens // PAGE_SIZE),
            max_spans=MAX_SPANS,
            max_tokens=MAX_TOKENS,
            vocab_size=shape.vocab_size,
        )
        rounds_head = (
            quantize_head and weights.format != "float" and weights.linears[HEAD].format == "float"
        )
        try:
            self._program = Program(
                runtime,
                max_rows=MAX_TOKENS,
                pages=self.limits.pages,
                layers=shape.layers,
                heads=shape.heads,
                kv_heads=shape.kv_heads,
                head_dim=shape.head_dim,
                inverse_frequencies=frequencies[0].tolist(),
                attention_factor=frequencies[1],
            )
            builder = DecoderBuilder(runtime, self._program, shape, weights)
            # The largest tensor goes first, while the memory that reading it needs is still free.
            head = builder.load(HEAD, as_int8=rounds_head)
            for layer in tracked(range(shape.layers), "Loading", progress):
                builder.add_layer(layer)
            builder.add_head(head)
            self._embedding = weights.embedding()
        except MemoryError:
            raise ExlkitError(
                f"There is not enough memory for {checkpoint.folder} with a cache of "
                f"{cache_tokens:,} tokens. Lower context and cache_tokens, or use fewer bits."
            ) from None
        except ValueError as error:
            raise ExlkitError(f"The CPU backend cannot run {checkpoint.folder}: {error}.") from None

        self.weight_bytes = builder.weight_bytes
        self.cache_bytes = self._program.cache_bytes
        notes = [instruction_set(), f"{threads} thread{'s' * (threads > 1)}"]
        if rounds_head:
            notes.append("head rounded to 8 bits")
        self.description = f"cpu ({', '.join(notes)})"

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        tokens = [token for span in spans for token in span.tokens]
        described = [(len(span.tokens), span.start, span.logits, span.pages) for span in spans]
        rows, positions, first = to_float32(self._embedding[tokens]), None, 0
        for span in spans:
            if span.embeddings is not None:
                rows[first + span.embeddings[0]] = span.embeddings[1]
            if span.positions is not None:
                if positions is None:
                    usual = [one.start + i for one in spans for i in range(len(one.tokens))]
                    positions = np.array(usual, np.int32)[:, None].repeat(
                        span.positions.shape[1], 1
                    )
                positions[first : first + len(span.tokens)] = span.positions
            first += len(span.tokens)
        return self._program.run(rows, described, positions)

    def copy(self, source: int, target: int, count: int) -> None:
        self._program.copy(source, target, count)

    def close(self) -> None:
        del self._program, self._embedding
