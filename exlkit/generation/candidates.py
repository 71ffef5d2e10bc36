"""Truncates a row of logits and draws from what is left, in NumPy, without sorting it all.

The native sampler covers temperature, top-k, top-p and min-p. This module serves the other
options, and every option where the extension was not built. The two must lay the candidates out
in the same order, since that order decides which token a seed gives.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exlkit.generation.options import Options

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

# Top-p may leave uncounted a far tail that weighs at most this share of what it cuts off anyway.
_NEGLIGIBLE = 0.002
_DRAW_BLOCK = 512


@dataclass(frozen=True, slots=True)
class Candidates:
    """The tokens that may still be drawn, with their unnormalised probabilities."""

    ids: Ids | None  # None stands for the whole vocabulary, in order
    weights: Floats

    def token_at(self, index: int) -> int:
        return index if self.ids is None else int(self.ids[index])

    def select(self, indexes: Ids) -> "Candidates":
        ids = indexes if self.ids is None else self.ids[indexes]
        return Candidates(ids, self.weights[indexes])

    def draw(self, quantile: float) -> int:
        """Return the token at a quantile of the distribution, which is above 0 and at most 1."""
        # A block is drawn first, since a running sum over a whole vocabulary is slow.
        block_weights = np.add.reduceat(self.weights, np.arange(0, len(self.weights), _DRAW_BLOCK))
        block, quantile_in_block = _locate(block_weights, quantile)
        start = block * _DRAW_BLOCK
        offset, _ = _locate(self.weights[start : start + _DRAW_BLOCK], quantile_in_block)
        return self.token_at(start + offset)

    def as_logits(self, vocab_size: int) -> Floats:
        """Return logits that give this distribution, with -inf for every other token."""
        logits = np.full(vocab_size, -np.inf, np.float32)
        with np.errstate(divide="ignore"):
            logits[slice(None) if self.ids is None else self.ids] = np.log(self.weights)
        return logits


def truncate(
    logits: Floats,
    max_logit: float,
    temperature: float,
    options: Options,
    xtc_spared: Collection[int],
) -> Candidates:
    """Apply temperature, top-k, top-p, min-p, typical sampling and XTC. May overwrite `logits`."""
    top_p = 1.0 if options.top_p is None else options.top_p
    ids = None
    if options.top_k and options.top_k < len(logits):
        ids = top_k_ids(logits, max_logit, options.top_k)
    elif top_p < 1:
        least_weight = _NEGLIGIBLE * (1 - top_p) / len(logits)
        is_likely = logits >= max_logit + temperature * math.log(least_weight)
        # Where more are likely, picking them out would cost more than it saves.
        if np.count_nonzero(is_likely) < len(logits) // 8:
            ids = np.flatnonzero(is_likely)

    weights = logits if ids is None else logits[ids]
    with np.errstate(over="ignore", under="ignore"):
        weights -= max_logit
        weights *= 1 / temperature
        np.exp(weights, out=weights)

    candidates = Candidates(ids, weights)
    if top_p < 1:
        candidates = candidates.select(_nucleus(candidates.weights, top_p))
    if options.min_p:
        candidates = candidates.select(np.flatnonzero(candidates.weights >= options.min_p))
    if options.typical_p is not None and options.typical_p < 1:
        candidates = candidates.select(_typical(candidates.weights, options.typical_p))
    if options.xtc_probability:
        _exclude_top_choices(candidates, options, xtc_spared)
    return candidates


def top_k_ids(logits: Floats, max_logit: float, k: int) -> Ids:
    """Return the ids of the k largest logits, largest first. Of equal ones the lower ids stay."""
    for margin in (8.0, 16.0, np.inf):
        ids = np.flatnonzero(logits >= max_logit - margin)
        if len(ids) >= k:
            break
    values = logits[ids]
    kth_largest = np.partition(values, -k)[-k]
    ids = ids[values >= kth_largest]
    largest: Ids = ids[np.argsort(-logits[ids], kind="stable")[:k]]
    return largest


def _nucleus(weights: Floats, top_p: float) -> Ids:
    """Return the indexes of the fewest largest weights that reach `top_p` of the total.

    The largest weight must be 1. Of equal weights at the edge, the first ones stay.
    """
    needed = top_p * float(np.einsum("i->", weights))  # several times quicker than sum()
    for floor in (1e-4, 1e-6, 0.0):
        indexes = np.flatnonzero(weights >= floor)
        values = weights[indexes]
        if values.sum() >= needed:
            break
    descending = np.sort(values)[::-1]
    count = int(descending.cumsum(dtype=np.float64).searchsorted(needed)) + 1
    count = min(count, len(indexes))
    smallest = descending[count - 1]
    is_kept = values > smallest
    ties = np.flatnonzero(values == smallest)
    is_kept[ties[: count - int(is_kept.sum())]] = True
    nucleus: Ids = indexes[is_kept]
    return nucleus


def _typical(weights: Floats, typical_p: float) -> Ids:
    """Return the indexes whose surprise is nearest the entropy, up to `typical_p` of the total."""
    probabilities = weights / weights.sum()
    surprises = -np.log(np.maximum(probabilities, np.float32(1e-37)))
    entropy = probabilities @ surprises
    distances = np.abs(surprises - entropy)
    for reach in (2.0, 4.0, 8.0, np.inf):
        near = np.flatnonzero(distances <= reach)
        if len(near) and probabilities[near].sum() >= typical_p:
            break
    near = near[np.argsort(distances[near], kind="stable")]
    count = probabilities[near].cumsum().searchsorted(typical_p) + 1
    typical: Ids = near[:count]
    return typical


def _exclude_top_choices(candidates: Candidates, options: Options, spared: Collection[int]) -> None:
    """Apply XTC in place: some of the time, remove all but the least likely of the top choices.

    The two outcomes are mixed into one distribution, so this takes no random number.
    """
    weights = candidates.weights
    probability = options.xtc_probability
    total = float(weights.sum())
    above = np.flatnonzero(weights >= max(options.xtc_threshold * total, 1e-30)).tolist()
    top_choices = [index for index in above if candidates.token_at(index) not in spared]
    excluded = sorted(top_choices, key=lambda index: weights[index])[1:]
    excluded_weights = weights[excluded]
    weights[excluded] = 0
    weights *= 1 - probability + probability * total / weights.sum()
    weights[excluded] = excluded_weights * (1 - probability)


def _locate(weights: Floats, quantile: float) -> tuple[int, float]:
    """Return the index of the weight in which a quantile falls, and the quantile within it."""
    running = weights.cumsum(dtype=np.float64)
    point = quantile * float(running[-1])
    index = int(running.searchsorted(point))
    before = float(running[index - 1]) if index else 0.0
    return index, (point - before) / (float(running[index]) - before)
