"""What the engine knows of a sequence, and the job that only scores one."""

from abc import ABC, abstractmethod
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.prompt_images import PromptImages


class Job(ABC):
    """A sequence in the engine. published <= computed <= first_wanted < len(tokens) between steps.

    Other threads may set `cancelled`. All else belongs to the engine's thread.
    """

    def __init__(self, tokens: list[int], pictures: PromptImages | None = None) -> None:
        self.tokens, self._pictures = tokens, pictures
        self.computed = 0  # positions whose keys and values are in `pages`
        self.published = 0  # positions that other jobs may take from there
        self.pages: list[int] = []
        self.cancelled = False

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""

    @property
    def settled(self) -> int:
        """The positions that this job will never write again. Only those can be shared."""
        return self.first_wanted

    @property
    def cache_keys(self) -> list[int]:
        """Two jobs have the same keys and values for as far as these agree."""
        return self._pictures.cache_keys(self.tokens) if self._pictures else self.tokens

    def span(self, tokens: list[int], logits: int) -> Span:
        """For the next positions to compute."""
        if self._pictures is None:
            return Span(tokens, self.computed, self.pages, logits)
        extent = self.computed, self.computed + len(tokens)
        images = self._pictures.embeddings(*extent), self._pictures.positions(*extent)
        return Span(tokens, self.computed, self.pages, logits, *images)

    def draft(self, most: int) -> list[int]:
        """Guesses at the tokens that follow, to be checked in the same pass."""
        return []

    @abstractmethod
    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        """Takes the outcome of a forward pass, and returns whether the job leaves the engine."""

    @abstractmethod
    def end(self, error: Exception | None) -> None:
        """Called as it leaves the engine, after its pages are released."""


class LogitsJob(Job):
    """Collects the logits of every position."""

    def __init__(
        self, tokens: list[int], vocab_size: int, pictures: PromptImages | None = None
    ) -> None:
        super().__init__(tokens, pictures)
        self.logits: Future[NDArray[np.float32]] = Future()
        self._rows = np.empty((len(tokens), vocab_size), np.float32)
        self._scored = 0

    @property
    def first_wanted(self) -> int:
        return self._scored

    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        self._rows[self._scored : self._scored + len(logits)] = logits
        self._scored += len(logits)
        return self._scored == len(self.tokens)

    def end(self, error: Exception | None) -> None:
        if self._scored == len(self.tokens):
            self.logits.set_result(self._rows)
        elif error is not None:
            self.logits.set_exception(error)
        else:
            self.logits.cancel()
