"""Guesses at the next tokens. A guess is kept only if the sampler picks it anyway."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.engine import Engine
from exlkit.generation.jobs import Job

# From a sequence, at most so many tokens that may follow it.
DraftProposer = Callable[[list[int], int], list[int]]

_LONGEST_DRAFT = 8
_LONGEST_REST = 32


class Drafter:
    """One request's drafts. They lengthen while they hit, and shorten and rest as they miss."""

    def __init__(self, guess: DraftProposer) -> None:
        self._guess = guess
        self._length, self._misses, self._resting = 2, 0, 0
        self.drafted = self.accepted = 0

    def draft(self, tokens: list[int], most: int) -> list[int]:
        if self._resting:
            self._resting -= 1
            return []
        return self._guess(tokens, min(most, self._length))

    def note(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        hit = accepted == drafted
        self._length = (
            min(2 * self._length, _LONGEST_DRAFT) if hit else max(accepted, self._length // 2, 1)
        )
        self._misses = 0 if accepted else self._misses + 1
        self._resting = min((1 << self._misses) // 2, _LONGEST_REST) if self._misses > 1 else 0


class NgramProposer:
    """Finds where the last tokens occurred before, and guesses what followed there."""

    _KEY = 3
    _PLACES_TRIED = 8

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = self._KEY

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - self._KEY : end])].append(end)
        self._indexed = max(self._KEY, len(tokens))
        places = self._ends.get(tuple(tokens[-self._KEY :]), [])[-self._PLACES_TRIED :]
        # Each is checked against the tokens, which a rewind may have changed.
        matches = [(_common_tail(tokens, end), end) for end in places if end < len(tokens)]
        length, end = max(matches, default=(0, 0))
        # The longer the match, the further it is trusted.
        return tokens[end : end + max(0, min(most, length - self._KEY + 1))]


def _common_tail(tokens: list[int], end: int) -> int:
    limit = min(end, 2 * _LONGEST_DRAFT)
    return next((n for n in range(limit) if tokens[end - 1 - n] != tokens[-1 - n]), limit)


class ModelProposer:
    """Asks a smaller model. Its engine's prefix reuse means that it computes only what is new."""

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._engine = engine
        self._vocab_size = min(vocab_size, engine.backend.limits.vocab_size)

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        if max(tokens) >= self._vocab_size:
            return []
        job = _Greedy(list(tokens), len(tokens) + most, self._vocab_size)
        self._engine.submit(job)
        try:
            while not self._engine.is_idle:
                self._engine.step()
        finally:
            self._engine.end_all(None)
        return job.tokens[len(tokens) :]


class _Greedy(Job):
    def __init__(self, tokens: list[int], length: int, vocab_size: int) -> None:
        super().__init__(tokens)
        self._length, self._vocab_size = length, vocab_size

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        self.tokens += logits[:, : self._vocab_size].argmax(axis=1).tolist()
        return len(self.tokens) >= self._length

    def end(self, error: Exception | None) -> None:
        """Whatever was guessed by then will do."""
