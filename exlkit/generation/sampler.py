"""Chooses tokens from logits, without ever sorting the whole vocabulary."""

import math
import random
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.options import Options
from exlkit.generation.penalties import Penalties
from exlkit.generation.results import TokenLogprob
from exlkit.util.errors import ExlkitError

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

# Below this, dividing by the temperature could overflow, and the outcome is greedy anyway.
_GREEDY_BELOW = 1e-5
# Top-p may leave uncounted a far tail that weighs at most this share of what it cuts off anyway.
_NEGLIGIBLE = 0.002


class Sampler:
    """One request's sampler.

    The order is transformers': bias, penalties, temperature, top-k, top-p, min-p, typical, and
    then XTC. Each token takes one random number, so a seed gives the same tokens however the
    request is scheduled or drafted.
    """

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        banned: Ids,
        dry_breakers: Collection[int] = (),
        xtc_spared: Collection[int] = (),
    ) -> None:
        self._options = options
        self._random = random.Random(None if options.seed is None else options.seed % 2**65)
        self._banned, self._xtc_spared = banned, xtc_spared
        self.penalties = Penalties(options, prompt, dry_breakers)
        self.logprob: TokenLogprob | None = None  # of the last token, if they were asked for

    def sample(
        self, logits: Floats, allowed: NDArray[np.bool_] | None = None, blocked: Sequence[int] = ()
    ) -> int:
        """Overwrites `logits`."""
        options = self._options
        reports_model = options.logprobs is not None and not options.logprobs_after_sampling
        untouched = logits.copy() if reports_model else None
        self.penalties.apply(logits)
        if allowed is not None:
            np.putmask(logits, ~allowed, -np.inf)
        for excluded in (self._banned, blocked):
            if len(excluded):
                logits[excluded] = -np.inf
        token = int(logits.argmax())  # the first NaN, if there is one
        best = _checked(float(logits[token]))

        ids: Ids | None
        ids, weights = np.array([token]), np.ones(1, np.float32)
        if (temperature := options.temperature or 0.0) >= _GREEDY_BELOW:
            ids, weights = self._candidates(logits, best, temperature)
            token = self._draw(ids, weights)
        if untouched is not None:
            untouched[self._banned] = -np.inf
            self.logprob = _logprob(token, untouched, options.logprobs or 0)
        elif options.logprobs is not None:
            scores = np.full(len(logits), -np.inf, np.float32)
            with np.errstate(divide="ignore"):
                scores[slice(None) if ids is None else ids] = np.log(weights)
            self.logprob = _logprob(token, scores, options.logprobs)
        self.penalties.push(token)
        return token

    def _candidates(
        self, logits: Floats, best: float, temperature: float
    ) -> tuple[Ids | None, Floats]:
        """The ids that are left (None is all), and their weights."""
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
        if options.typical_p is not None and options.typical_p < 1:
            ids, weights = _keep(ids, weights, _typical(weights, options.typical_p))
        if options.xtc_probability:
            self._exclude_top_choices(ids, weights)
        return ids, weights

    def _exclude_top_choices(self, ids: Ids | None, weights: Floats) -> None:
        """Removes all but the least likely of the top choices, some of the time.

        The two outcomes are mixed into one distribution, so this takes no random number.
        """
        options, total = self._options, float(weights.sum())
        above = np.flatnonzero(weights >= max(options.xtc_threshold * total, 1e-30)).tolist()
        top = [i for i in above if (i if ids is None else int(ids[i])) not in self._xtc_spared]
        excluded = sorted(top, key=lambda index: weights[index])[1:]
        held = weights[excluded]
        weights[excluded] = 0
        weights *= 1 - options.xtc_probability + options.xtc_probability * total / weights.sum()
        weights[excluded] = held * (1 - options.xtc_probability)

    def _draw(self, ids: Ids | None, weights: Floats) -> int:
        # Two levels, since a running sum over a whole vocabulary takes longer than all the rest.
        block = 512
        totals = np.add.reduceat(weights, np.arange(0, len(weights), block))
        index, within = _locate(totals, 1 - self._random.random())
        index = index * block + _locate(weights[index * block : (index + 1) * block], within)[0]
        return index if ids is None else int(ids[index])


def _checked(best: float) -> float:
    if best == -math.inf:
        raise ExlkitError(
            "No token can be sampled: logit_bias, banned_strings or the grammar bans them all."
        )
    if not math.isfinite(best):
        raise ExlkitError(
            f"The model's logits hold {best}. Its weights may be damaged, its activations may "
            "overflow 16-bit floats, or a RoPE override may be far out of range."
        )
    return best


def _logprob(token: int, scores: Floats, alternatives: int) -> TokenLogprob:
    scores -= _checked(float(scores.max()))
    total = math.log(np.exp(scores).sum(dtype=np.float64))
    top = _largest(scores, 0.0, min(alternatives, len(scores))).tolist() if alternatives else []
    return TokenLogprob(
        token_id=token,
        logprob=float(scores[token]) - total,
        top={one: float(scores[one]) - total for one in top if scores[one] > -np.inf},
    )


def _typical(weights: Floats, share: float) -> Ids:
    """The weights whose surprise is nearest the average, until they reach `share` of the total."""
    probabilities = weights / weights.sum()
    surprises = -np.log(np.maximum(probabilities, np.float32(1e-37)))
    distances = np.abs(surprises - probabilities @ surprises)
    for reach in (2.0, 4.0, 8.0, np.inf):
        near = np.flatnonzero(distances <= reach)
        if len(near) and probabilities[near].sum() >= share:
            break
    near = near[np.argsort(distances[near], kind="stable")]
    typical: Ids = near[: probabilities[near].cumsum().searchsorted(share) + 1]
    return typical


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
