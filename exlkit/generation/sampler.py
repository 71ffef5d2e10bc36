"""Chooses tokens from logits, without ever sorting the whole vocabulary."""

import math
import random
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.errors import ExlkitError
from exlkit.generation.options import Options

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

# Below this, dividing by the temperature could overflow, and the outcome is greedy anyway.
_GREEDY_BELOW = 1e-5
# Top-p may leave uncounted a far tail that weighs at most this share of what it cuts off anyway.
_NEGLIGIBLE = 0.002


class Sampler:
    """One request's sampler.

    The order is transformers': bias, penalties, temperature, top-k, top-p, min-p. Each token takes
    one random number, so a seed gives the same tokens however the request is scheduled.
    """

    def __init__(self, options: Options, prompt: Sequence[int], banned: Ids) -> None:
        self._options = options
        self._random = random.Random(None if options.seed is None else options.seed % 2**65)
        self._banned = banned
        biases = options.logit_bias or {}
        self._bias_ids = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._repetition = options.repetition_penalty or 1.0
        self._seen = _Tally(prompt if self._repetition != 1 else ())
        self._counts_uses = bool(options.presence_penalty or options.frequency_penalty)
        self._used = _Tally(prompt if self._counts_uses and options.penalize_prompt else ())

    def sample(self, logits: Floats) -> int:
        """Overwrites `logits`."""
        self._adjust(logits)
        token = int(logits.argmax())  # the first NaN, if there is one
        best = float(logits[token])
        if best == -math.inf:
            raise ExlkitError("No token can be sampled: logit_bias bans them all.")
        if not math.isfinite(best):
            raise ExlkitError(
                f"The model's logits hold {best}. Its weights may be damaged, its activations may "
                "overflow 16-bit floats, or a RoPE override may be far out of range."
            )
        temperature = self._options.temperature or 0.0
        if temperature >= _GREEDY_BELOW:
            token = self._draw(*self._candidates(logits, best, temperature))
        if self._repetition != 1:
            self._seen.add(token)
        if self._counts_uses:
            self._used.add(token)
        return token

    def _adjust(self, logits: Floats) -> None:
        if len(self._bias_ids):
            logits[self._bias_ids] += self._biases
        if len(seen := self._seen.ids):
            penalty = self._repetition
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty).astype(np.float32)
        if len(self._used.ids):
            presence, frequency = self._options.presence_penalty, self._options.frequency_penalty
            logits[self._used.ids] -= (presence or 0) + (frequency or 0) * self._used.counts
        if len(self._banned):
            logits[self._banned] = -np.inf

    def _candidates(
        self, logits: Floats, best: float, temperature: float
    ) -> tuple[Ids | None, Floats]:
        """The ids that are left (None is all), and their weights, of which the largest is 1."""
        options, ids = self._options, None
        top_p = 1.0 if options.top_p is None else options.top_p
        if options.top_k and options.top_k < len(logits):
            ids = _largest(logits, best, options.top_k)
        elif top_p < 1:
            least_weight = _NEGLIGIBLE * (1 - top_p) / len(logits)
            likely = logits >= best + temperature * math.log(least_weight)
            if np.count_nonzero(likely) < len(logits) // 8:  # or picking them out costs more
                ids = np.flatnonzero(likely)
        weights = logits if ids is None else logits[ids]
        with np.errstate(over="ignore", under="ignore"):
            weights -= best
            weights *= 1 / temperature
            np.exp(weights, out=weights)
        if top_p < 1:
            ids, weights = _keep(ids, weights, _nucleus(weights, top_p))
        if options.min_p:
            ids, weights = _keep(ids, weights, np.flatnonzero(weights >= options.min_p))
        return ids, weights

    def _draw(self, ids: Ids | None, weights: Floats) -> int:
        # Two levels, since a running sum over a whole vocabulary takes longer than all the rest.
        block = 512
        totals = np.add.reduceat(weights, np.arange(0, len(weights), block))
        index, within = _locate(totals, 1 - self._random.random())
        index = index * block + _locate(weights[index * block : (index + 1) * block], within)[0]
        return index if ids is None else int(ids[index])


class _Tally:
    """Distinct token ids and their counts, as arrays."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.ids, self.counts = np.unique(np.array(tokens, np.intp), return_counts=True)

    def add(self, token: int) -> None:
        place = int(self.ids.searchsorted(token))
        if place < len(self.ids) and self.ids[place] == token:
            self.counts[place] += 1
        else:
            self.ids = np.insert(self.ids, place, token)
            self.counts = np.insert(self.counts, place, 1)


def _keep(ids: Ids | None, weights: Floats, kept: Ids) -> tuple[Ids, Floats]:
    return kept if ids is None else ids[kept], weights[kept]


def _largest(logits: Floats, best: float, count: int) -> Ids:
    """The `count` largest. Of equal ones the lower ids stay, as with argmax."""
    for below in (8.0, 16.0, np.inf):
        ids = np.flatnonzero(logits >= best - below)
        if len(ids) >= count:
            break
    values = logits[ids]
    ids = ids[values >= np.partition(values, -count)[-count]]
    largest: Ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
    return largest


def _nucleus(weights: Floats, share: float) -> Ids:
    """The fewest largest weights that reach `share` of the total. The largest is 1."""
    needed = share * float(np.einsum("i->", weights))  # several times quicker than sum()
    for floor in (1e-4, 1e-6, 0.0):
        ids = np.flatnonzero(weights >= floor)
        values = weights[ids]
        if values.sum() >= needed:
            break
    descending = np.sort(values)[::-1]
    count = min(int(descending.cumsum(dtype=np.float64).searchsorted(needed)) + 1, len(ids))
    kept = values > descending[count - 1]
    kept[np.flatnonzero(values == descending[count - 1])[: count - int(kept.sum())]] = True
    nucleus: Ids = ids[kept]
    return nucleus


def _locate(weights: Floats, share: float) -> tuple[int, float]:
    """The weight in which a share (above 0) of the total falls, and how far into it."""
    running = weights.cumsum(dtype=np.float64)
    point = share * float(running[-1])
    index = int(running.searchsorted(point))
    before = float(running[index - 1]) if index else 0.0
    return index, (point - before) / (float(running[index]) - before)
