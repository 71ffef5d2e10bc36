"""Classifier-free guidance, which samples each token from the logits of two sequences."""

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.jobs import Job, PassTime
from exlkit.generation.prompt_images import PromptImages


class GuidanceJob(Job):
    """Computes a negative prompt followed by another job's reply, and lends that job its logits.

    The two usually share a forward pass. When one is ahead, it pauses and gives up its pages, so
    they cannot block each other even if the cache holds only one of them.
    """

    is_guide = True
    resumes_first = True

    def __init__(
        self, prompt: list[int], scale: float, images: PromptImages | None, adapter: str | None
    ) -> None:
        super().__init__(list(prompt), images, adapter)
        self.prompt_length = len(prompt)
        self._scale = scale
        self._released_length = len(prompt)
        self._logprobs: NDArray[np.float32] | None = None  # for the token after `tokens`
        self._error: Exception | None = None
        self._is_cancelled = False

    # The engine's side

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def settled(self) -> int:
        return self._released_length - 1

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    @property
    def should_pause(self) -> bool:
        return self._logprobs is not None

    @property
    def can_resume(self) -> bool:
        return self._logprobs is None or self._is_cancelled

    def lend_rows(self, logits: NDArray[np.float32]) -> None:
        if len(logits):
            self._logprobs = _log_softmax(logits[0])

    def advance(self, span: Span, logits: NDArray[np.float32], pass_time: PassTime) -> bool:
        return self._is_cancelled

    def end(self, error: Exception | None) -> None:
        self._error = error

    # The guided job's side

    @property
    def is_ready(self) -> bool:
        """Whether `mix` has what it needs for the next token, or an error to raise."""
        return self._logprobs is not None or self._error is not None

    def mix(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the guided logits, given those of the other sequence."""
        if self._error is not None:
            raise self._error
        assert self._logprobs is not None
        return self._scale * _log_softmax(logits) + (1 - self._scale) * self._logprobs

    def push(self, token: int) -> None:
        self.tokens.append(token)
        self._logprobs = None

    def pop(self, count: int) -> None:
        """Take back the last tokens, which have not been released."""
        del self.tokens[-count:]

    def release(self) -> None:
        """Make the oldest of the held tokens final."""
        self._released_length += 1

    def cancel(self) -> None:
        self._is_cancelled = True


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    # Logits that are not finite stay so, and the sampler reports them.
    with np.errstate(invalid="ignore"):
        shifted: NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
