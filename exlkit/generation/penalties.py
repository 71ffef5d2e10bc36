"""What a request adds to and takes from logits, given the tokens so far."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.options import Options

# A longer repeat is penalised as one of this length, which is already far beyond any logit.
_LONGEST_REPEAT = 50


class Penalties:
    def __init__(
        self, options: Options, prompt: Sequence[int], dry_breakers: Collection[int]
    ) -> None:
        self._options, self._dry_breakers = options, dry_breakers
        biases = options.logit_bias or {}
        self._bias_ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._repetition = options.repetition_penalty or 1.0
        self._seen = _Tally(prompt) if self._repetition != 1 else None
        self._used = None
        if options.presence_penalty or options.frequency_penalty:
            self._used = _Tally(prompt if options.penalize_prompt else ())
        self._history = np.array(prompt if options.dry_multiplier else (), np.intp)

    def push(self, token: int) -> None:
        for tally in filter(None, (self._seen, self._used)):
            tally.add(token, 1)
        if self._options.dry_multiplier:
            self._history = np.append(self._history, token)

    def pop(self, token: int) -> None:
        """Forgets the last token."""
        for tally in filter(None, (self._seen, self._used)):
            tally.add(token, -1)
        self._history = self._history[:-1]

    def apply(self, logits: NDArray[np.float32]) -> None:
        options = self._options
        if len(self._bias_ids):
            logits[self._bias_ids] += self._biases
        if self._seen:
            seen, penalty = self._seen.ids, self._repetition
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty).astype(np.float32)
        if self._used:
            each_use = (options.frequency_penalty or 0) * self._used.counts
            logits[self._used.ids] -= (options.presence_penalty or 0) + each_use
        if options.dry_multiplier:
            for token, length in self._repeats().items():
                exponent = (length - options.dry_allowed_length) * math.log(options.dry_base)
                logits[token] -= options.dry_multiplier * math.exp(min(exponent, 50))

    def _repeats(self) -> dict[int, int]:
        """For each token that would extend a repeated phrase, the length of the longest."""
        history = self._history[-self._options.dry_range :]
        ends = np.arange(len(history) - 1)  # of earlier phrases that match so far
        lengths: dict[int, int] = {}
        for back in range(min(_LONGEST_REPEAT, len(history))):
            if int(history[-1 - back]) in self._dry_breakers or not len(ends):
                break
            ends = ends[ends >= back]
            ends = ends[history[ends - back] == history[-1 - back]]
            if back + 1 >= self._options.dry_allowed_length:
                lengths |= dict.fromkeys(history[ends + 1].tolist(), back + 1)
        return {n: length for n, length in lengths.items() if n not in self._dry_breakers}


class _Tally:
    """Distinct token ids and their counts, as arrays."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.ids, self.counts = np.unique(np.array(tokens, np.intp), return_counts=True)

    def add(self, token: int, count: int) -> None:
        place = int(self.ids.searchsorted(token))
        if place == len(self.ids) or self.ids[place] != token:
            self.ids, self.counts = (
                np.insert(self.ids, place, token),
                np.insert(self.counts, place, 0),
            )
        self.counts[place] += count
        if not self.counts[place]:
            self.ids, self.counts = np.delete(self.ids, place), np.delete(self.counts, place)
