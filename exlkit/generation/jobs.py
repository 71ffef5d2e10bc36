"""What the engine knows of a sequence, whatever it is computed for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.prompt_images import PromptImages
from exlkit.generation.sampler import PreparedRow

_ASSUMED_SAMPLING_SECONDS = 0.05


@dataclass(slots=True)
class PassTime:
    """When a forward pass began and ended, by `time.perf_counter`."""

    began: float
    ended: float


class Job(ABC):
    """A sequence in the engine.

    Between steps, published <= computed <= first_wanted, and computed < len(tokens). Once it is
    submitted, a job belongs to the engine's thread.
    """

    # Whether the job wants many rows of logits and keeps none. The scheduler then limits how many
    # rows one pass gives it, so that its memory does not grow with the vocabulary.
    reduces_logits = False
    # Whether its rows are for another job, which extends its sequence. See `lend_rows`.
    is_guide = False
    # Whether it goes back to the front of the queue after a pause, since a job waits for it.
    resumes_first = False

    def __init__(
        self, tokens: list[int], images: PromptImages | None = None, adapter: str | None = None
    ) -> None:
        self.tokens = tokens
        self.adapter = adapter
        self.computed = 0  # positions whose keys and values are in `pages`
        self.published = 0  # positions that other jobs may take from there
        self.pages: list[int] = []
        # Jobs of one group share pages even where the prefix cache is switched off.
        self.cache_group = object()
        # How long the job last took with its rows. Until that is known, it counts as slow.
        self.sampling_seconds = _ASSUMED_SAMPLING_SECONDS
        self.missed_turns = 0  # steps in a row that had no time left for its rows
        self._images = images

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""

    @property
    def settled(self) -> int:
        """The number of positions that this job will never write again. Only those are shared."""
        return self.first_wanted

    @property
    def is_cancelled(self) -> bool:
        """Whether the caller has given up, which it may do from any thread."""
        return False

    @property
    def should_pause(self) -> bool:
        """Whether the job has run as far ahead of its reader as it may."""
        return False

    @property
    def can_resume(self) -> bool:
        """Whether the reader of a paused job has caught up."""
        return True

    @property
    def cache_keys(self) -> list[int]:
        """The tokens as the prefix cache knows them, with each image's own key in its places."""
        if self._images is None:
            return self.tokens
        return self._images.cache_keys(self.tokens)

    def span(self, tokens: list[int]) -> Span:
        """Return the span that computes these tokens at the job's next positions."""
        start = self.computed
        end = start + len(tokens)
        logits = max(0, end - max(start, self.first_wanted))
        if self._images is None:
            return Span(tokens, start, self.pages, logits, adapter=self.adapter)
        embeddings = self._images.embeddings(start, end)
        positions = self._images.positions(start, end)
        return Span(tokens, start, self.pages, logits, embeddings, positions, self.adapter)

    def draft_length(self, limit: int) -> int:
        """Return how many draft tokens the next pass should check for this job, up to a limit."""
        return 0

    def lend_rows(self, logits: NDArray[np.float32]) -> None:  # noqa: B027
        """Take a guide's rows. This comes before any job samples, and its `advance` after all."""

    def prepare_row(self, logits: NDArray[np.float32], pass_time: PassTime) -> PreparedRow | None:
        """Return the first of the job's rows, ready to sample, or None if there is none to sample.

        The engine samples the rows of all its jobs in one call, and then calls `advance`.
        """
        return None

    @abstractmethod
    def advance(self, span: Span, logits: NDArray[np.float32], pass_time: PassTime) -> bool:
        """Take the job's rows of a forward pass, and return whether the job is complete.

        If the step has no time left for the job, `logits` is empty although the span wanted rows.
        """

    @abstractmethod
    def end(self, error: Exception | None) -> None:
        """Deliver the outcome. It is called once, after the job's pages have been released."""
