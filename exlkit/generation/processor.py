"""Runs a user's `logits_processor`, so that nothing it does can harm another request."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.options import LogitsProcessor
from exlkit.util.errors import RequestError, short_repr


class ProcessorRunner:
    """Calls one request's processor. `undefined_ids` are those that the tokenizer lacks."""

    def __init__(self, processor: LogitsProcessor, undefined_ids: NDArray[np.intp]) -> None:
        self._processor = processor
        self._undefined_ids = undefined_ids

    def run(
        self,
        token_ids: list[int],
        allowed: NDArray[np.bool_] | None,
        blocked: Sequence[int],
        logits: NDArray[np.float32],
    ) -> None:
        """Replace a row of logits with what the processor makes of it."""
        # The sampler rules these out in any case. A processor that keeps only a few tokens has to
        # see that, or it might keep none that can be sampled.
        logits[self._undefined_ids] = -np.inf
        logits[list(blocked)] = -np.inf
        if allowed is not None:
            np.putmask(logits, ~allowed, -np.inf)

        try:
            returned = self._processor(list(token_ids), logits)
        except BaseException as error:
            # SystemExit would end the engine's thread, and StopIteration would pass for the end of
            # the reader's loop.
            ends_loops = isinstance(error, StopIteration | StopAsyncIteration)
            if isinstance(error, Exception) and not ends_loops:
                raise
            raise RequestError(f"logits_processor raised {short_repr(error)}.") from error

        if returned is not None and returned is not logits:
            row = np.asarray(returned)
            if row.shape != logits.shape or row.dtype.kind not in "fiu":
                raise RequestError(
                    f"logits_processor returned {short_repr(returned)}, of shape {row.shape}. It "
                    f"should return None, or numbers of shape {logits.shape}."
                )
            logits[:] = row
        largest = logits.max()
        if largest == -np.inf:
            raise RequestError("No token can be sampled: logits_processor left none above -inf.")
        if not np.isfinite(largest):
            raise RequestError(
                f"The logits hold {largest} after logits_processor. It should leave only finite "
                "numbers and -inf."
            )
