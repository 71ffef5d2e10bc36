"""The jobs that compute a fixed sequence and sample nothing."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.jobs import Job, PassTime
from exlkit.generation.prompt_images import PromptImages
from exlkit.generation.results import TokenLogprob
from exlkit.generation.sampler import token_logprob
from exlkit.util.errors import BackendError


class PrefillJob(Job):
    """Puts a sequence into the cache. Its subclasses also take the last `rows` rows of logits."""

    def __init__(
        self,
        tokens: list[int],
        images: PromptImages | None = None,
        adapter: str | None = None,
        rows: int = 0,
    ) -> None:
        super().__init__(tokens, images, adapter)
        self._first_row_position = len(tokens) - rows
        self._rows_taken = 0
        self._is_complete = False
        self._is_cancelled = False
        self._error: Exception | None = None
        self._ended = threading.Event()

    @property
    def first_wanted(self) -> int:
        return self._first_row_position + self._rows_taken

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True

    def wait(self) -> None:
        """Return when the job is complete, or raise whatever ended it before that."""
        self._ended.wait()
        if self._error is not None:
            raise self._error
        if not self._is_complete:
            raise BackendError("The model was closed before the logits were ready.")

    def advance(self, span: Span, logits: NDArray[np.float32], pass_time: PassTime) -> bool:
        self._take_rows(self._rows_taken, logits)
        self._rows_taken += len(logits)
        computed = span.start + len(span.tokens)
        self._is_complete = computed == self.first_wanted == len(self.tokens)
        return self._is_complete

    def end(self, error: Exception | None) -> None:
        self._error = error
        self._ended.set()

    def _take_rows(self, first: int, logits: NDArray[np.float32]) -> None:
        """Use some more of the wanted rows, of which `first` have come before."""


class LogitsJob(PrefillJob):
    """Collects the logits of a sequence's last `rows` positions."""

    def __init__(
        self, tokens: list[int], rows: int, vocab_size: int, adapter: str | None = None
    ) -> None:
        super().__init__(tokens, adapter=adapter, rows=rows)
        self.logits = np.empty((rows, vocab_size), np.float32)

    def _take_rows(self, first: int, logits: NDArray[np.float32]) -> None:
        self.logits[first : first + len(logits)] = logits


class ScoringJob(PrefillJob):
    """Finds the log-probability of each token of a continuation, which must not be empty."""

    reduces_logits = True

    def __init__(
        self,
        prompt: list[int],
        continuation: Sequence[int],
        alternatives: int,
        images: PromptImages | None = None,
        adapter: str | None = None,
    ) -> None:
        # The last token is only predicted, so it need not be computed.
        super().__init__([*prompt, *continuation[:-1]], images, adapter, rows=len(continuation))
        self.logprobs: list[TokenLogprob] = []
        self._continuation = continuation
        self._alternatives = alternatives

    def _take_rows(self, first: int, logits: NDArray[np.float32]) -> None:
        for index, row in enumerate(logits, first):
            self.logprobs.append(token_logprob(self._continuation[index], row, self._alternatives))
