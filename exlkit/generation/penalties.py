"""The logit bias and the repetition, presence, frequency and DRY penalties of one request."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.options import Options

# A longer repeat is penalised as one of this length, which is already far beyond any logit.
_LONGEST_REPEAT = 50


class Penalties:
    """Follows a request's tokens, and changes each row of logits to suit them."""

    def __init__(
        self, options: Options, prompt: Sequence[int], dry_breakers: Collection[int]
    ) -> None:
        self._options = options
        self._dry_breakers = dry_breakers
        biases = options.logit_bias or {}
        self._bias_ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)

        # Each record of the tokens so far is kept only if a penalty needs it.
        self._repetition_penalty = options.repetition_penalty or 1.0
        self._repetition_counts = None
        if self._repetition_penalty != 1:
            self._repetition_counts = _TokenCounts(prompt)
        self._frequency_counts = None
        if options.presence_penalty or options.frequency_penalty:
            self._frequency_counts = _TokenCounts(prompt if options.penalize_prompt else ())
        self._dry_history = np.array(prompt if options.dry_multiplier else (), np.intp)
        is_counting = self._repetition_counts is not None or self._frequency_counts is not None
        self.are_used = bool(biases or is_counting or options.dry_multiplier)

    def push(self, token: int) -> None:
        """Record a token that was sampled."""
        self._count(token, 1)
        if self._options.dry_multiplier:
            self._dry_history = np.append(self._dry_history, token)

    def pop(self, token: int) -> None:
        """Forget the last token, which the caller names."""
        self._count(token, -1)
        self._dry_history = self._dry_history[:-1]

    def apply(self, logits: NDArray[np.float32]) -> None:
        """Add the bias to a row of logits and subtract the penalties, in place."""
        options = self._options
        if len(self._bias_ids):
            logits[self._bias_ids] += self._biases
        if self._repetition_counts is not None:
            ids = self._repetition_counts.ids
            penalty = self._repetition_penalty
            logits[ids] *= np.where(logits[ids] > 0, 1 / penalty, penalty).astype(np.float32)
        if self._frequency_counts is not None:
            presence = options.presence_penalty or 0
            frequency = (options.frequency_penalty or 0) * self._frequency_counts.counts
            logits[self._frequency_counts.ids] -= presence + frequency
        if options.dry_multiplier:
            for token, length in self._repeat_lengths().items():
                exponent = (length - options.dry_allowed_length) * math.log(options.dry_base)
                logits[token] -= options.dry_multiplier * math.exp(min(exponent, 50))

    def _count(self, token: int, change: int) -> None:
        for counts in (self._repetition_counts, self._frequency_counts):
            if counts is not None:
                counts.add(token, change)

    def _repeat_lengths(self) -> dict[int, int]:
        """Map each token that would extend a repeated phrase to the longest phrase's length."""
        history = self._dry_history[-self._options.dry_range :]
        # The last positions of the earlier phrases that match the end of the history so far.
        ends = np.arange(len(history) - 1)
        lengths: dict[int, int] = {}
        for back in range(min(_LONGEST_REPEAT, len(history))):
            token = int(history[-1 - back])
            if token in self._dry_breakers or not len(ends):
                break
            ends = ends[ends >= back]
            ends = ends[history[ends - back] == token]
            length = back + 1
            if length >= self._options.dry_allowed_length:
                lengths |= dict.fromkeys(history[ends + 1].tolist(), length)
        return {
            token: length for token, length in lengths.items() if token not in self._dry_breakers
        }


class _TokenCounts:
    """The distinct token ids of a sequence, sorted, and how often each occurs."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.ids, self.counts = np.unique(np.array(tokens, np.intp), return_counts=True)

    def add(self, token: int, change: int) -> None:
        index = int(self.ids.searchsorted(token))
        if index == len(self.ids) or self.ids[index] != token:
            self.ids = np.insert(self.ids, index, token)
            self.counts = np.insert(self.counts, index, 0)
        self.counts[index] += change
        if not self.counts[index]:
            self.ids = np.delete(self.ids, index)
            self.counts = np.delete(self.counts, index)
