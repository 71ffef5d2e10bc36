"""exllamav2's sampler, for the settings that exlkit's own lacks.

The stages run in exllamav2's order. Top-p, typical sampling, XTC and DRY are exlkit's, so that they
mean the same whether or not this sampler is needed.
"""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exlkit.compat.settings import Settings
from exlkit.generation.candidates import top_k_ids
from exlkit.generation.options import Options
from exlkit.generation.penalties import Penalties
from exlkit.util.errors import RequestError

Logits = NDArray[np.float32]
Probabilities = NDArray[np.float64]

# exllamav2 is greedy below this temperature.
GREEDY_BELOW = 0.01
# It drops tokens less likely than this before it sorts.
_NEGLIGIBLE = 1e-8
# It scales its random number by this, to stay clear of rounding in the last token's share.
_RANDOM_SCALE = 0.9998


@dataclass(frozen=True, slots=True)
class Distribution:
    """The tokens that may still be drawn, and their probabilities, which add up to 1."""

    ids: NDArray[np.intp]
    probabilities: Probabilities

    def select(self, selection: slice | NDArray[np.intp] | NDArray[np.bool_]) -> "Distribution":
        return Distribution(self.ids[selection], self.probabilities[selection]).normalized()

    def normalized(self) -> "Distribution":
        return Distribution(self.ids, self.probabilities / self.probabilities.sum())

    def sorted(self) -> "Distribution":
        """Return the likeliest tokens first, without the negligible ones."""
        indexes = np.flatnonzero(self.probabilities >= _NEGLIGIBLE)
        return self.select(indexes[np.argsort(-self.probabilities[indexes], kind="stable")])

    def at_least(self, probability: float) -> "Distribution":
        """Return the tokens of at least this probability. The likeliest always stays."""
        return self.select(self.probabilities >= min(probability, self.probabilities.max()))


@dataclass(frozen=True, slots=True)
class Draw:
    """A sampled token, with the distribution that it was drawn from."""

    token: int
    probability: float
    distribution: Distribution


class ExllamaSampler:
    """Samples one sequence, with one random number for each token."""

    def __init__(
        self,
        settings: Settings,
        bias: Logits,
        generator: random.Random,
        dry_breakers: Collection[int] = (),
        xtc_spared: Collection[int] = (),
    ) -> None:
        self._settings = settings
        self._bias = bias
        self._random = generator
        self._dry_breakers = dry_breakers
        self._xtc_spared = xtc_spared
        self._dry_options = Options(
            dry_multiplier=settings.dry_multiplier,
            dry_base=settings.dry_base,
            dry_allowed_length=settings.dry_allowed_length,
            dry_range=settings.dry_range,
        )
        # The most surprise, in bits, that mirostat allows. exllamav2 keeps one for each batch row.
        mu = settings.mirostat_mu
        self.mirostat_mu = (mu[0] if isinstance(mu, list) else mu) or 2 * settings.mirostat_tau

    def sample(self, token_ids: Sequence[int], logits: Logits) -> Draw:
        """Draw the token that follows a sequence. This overwrites `logits`."""
        settings = self._settings
        _apply_repetition_penalties(settings, token_ids, logits)
        logits += self._bias
        if settings.dry_multiplier:
            Penalties(self._dry_options, token_ids, self._dry_breakers).apply(logits)
        distribution = self._truncate(_softmax(settings, logits))
        distribution = _apply_late_temperature(settings, distribution)
        if settings.xtc_probability:
            distribution = _exclude_top_choices(settings, distribution, self._xtc_spared)

        quantile = self._random.random()
        if settings.skew:
            distribution = distribution.sorted()
            quantile **= math.exp(-settings.skew)
        cumulative = distribution.probabilities.cumsum()
        index = int(cumulative.searchsorted(quantile * _RANDOM_SCALE, side="right"))
        probability = float(distribution.probabilities[index])
        if settings.mirostat:
            surprise = -math.log2(probability)
            self.mirostat_mu += settings.mirostat_eta * (settings.mirostat_tau - surprise)
        return Draw(int(distribution.ids[index]), probability, distribution)

    def _truncate(self, distribution: Distribution) -> Distribution:
        settings = self._settings
        if 0 < settings.top_p < 1:
            distribution = _first_reaching(distribution.sorted(), settings.top_p)
        if settings.top_a > 0:
            likeliest = distribution.probabilities.max()
            distribution = distribution.at_least(settings.top_a * likeliest**2)
        if settings.min_p > 0:
            distribution = distribution.at_least(settings.min_p * distribution.probabilities.max())
        if 0 < settings.tfs < 1:
            distribution = _tail_free(distribution, settings.tfs)
        if 0 < settings.typical < 1:
            distribution = _typical(distribution, settings.typical)
        if settings.mirostat:
            distribution = distribution.sorted().at_least(2 ** min(0, -self.mirostat_mu))
        return distribution


def _apply_repetition_penalties(
    settings: Settings, token_ids: Sequence[int], logits: Logits
) -> None:
    """Penalise the last `token_repetition_range` tokens, and fade out over the `decay` before."""
    full_range = settings.token_repetition_range
    if full_range < 0:
        full_range = len(token_ids)
    decay = settings.token_repetition_decay
    start = max(0, len(token_ids) - full_range - decay)
    newest_first = np.array(token_ids[start:], np.intp)[::-1]
    ages = np.arange(len(newest_first))
    strengths = 1 - np.maximum(0, ages - full_range) / max(decay, 1)

    # The repetition and presence penalties count a token once, by its newest use.
    ids, newest_use, uses = np.unique(newest_first, return_index=True, return_inverse=True)
    factor = 1 + (settings.token_repetition_penalty - 1) * strengths[newest_use]
    values = logits[ids] * np.where(logits[ids] > 0, 1 / factor, factor)
    values -= settings.token_presence_penalty * strengths[newest_use]
    values -= settings.token_frequency_penalty * np.bincount(uses, strengths, len(ids))
    logits[ids] = values


def _softmax(settings: Settings, logits: Logits) -> Distribution:
    """Return the distribution after temperature, smoothing and top-k."""
    max_logit = float(logits.max())
    if not math.isfinite(max_logit):
        raise RequestError(
            f"No token can be sampled, since the largest logit is {max_logit}. token_bias, "
            "ban_tokens or banned_strings may ban them all."
        )
    temperature = 1.0 if settings.temperature_last else settings.temperature
    top_k = settings.top_k
    if settings.temperature < GREEDY_BELOW:
        temperature = 1.0
        top_k = 1
    is_truncated = 0 < top_k < len(logits)
    ids = top_k_ids(logits, max_logit, top_k) if is_truncated else np.arange(len(logits))
    scores = logits[ids].astype(np.float64) - max_logit
    if settings.smoothing_factor > 0:
        scores = -settings.smoothing_factor * scores**2
    return Distribution(ids, np.exp(scores / temperature)).normalized()


def _first_reaching(distribution: Distribution, total: float) -> Distribution:
    """Keep the first tokens whose probabilities together reach a total."""
    count = int(distribution.probabilities.cumsum().searchsorted(total)) + 1
    return distribution.select(slice(count))


def _tail_free(distribution: Distribution, share: float) -> Distribution:
    """Cut the sorted probabilities where they have passed a share of their total curvature."""
    distribution = distribution.sorted()
    curvature = np.abs(np.diff(distribution.probabilities, 2))
    if not curvature.any():
        return distribution
    count = int(curvature.cumsum().searchsorted(share * curvature.sum(), side="right")) + 1
    return distribution.select(slice(count))


def _typical(distribution: Distribution, total: float) -> Distribution:
    """Keep the tokens whose surprise is nearest the entropy, until they reach a total."""
    distribution = distribution.sorted()
    surprises = -np.log(distribution.probabilities)
    distances = np.abs(surprises - distribution.probabilities @ surprises)
    return _first_reaching(distribution.select(np.argsort(distances, kind="stable")), total)


def _apply_late_temperature(settings: Settings, distribution: Distribution) -> Distribution:
    """Apply `temperature_last`, or a dynamic temperature, which rises with the entropy."""
    probabilities = distribution.probabilities
    if len(probabilities) == 1:
        return distribution
    if settings.max_temp > settings.min_temp:
        possible = probabilities[probabilities > 0]
        entropy = abs(float(possible @ np.log(possible)))
        relative_entropy = entropy / math.log(len(probabilities))
        span = settings.max_temp - settings.min_temp
        temperature = settings.min_temp + span * relative_entropy**settings.temp_exponent
    elif settings.temperature_last:
        temperature = settings.temperature
    else:
        return distribution
    # Relative to the likeliest, so that a low temperature cannot round them all to zero.
    weights = (probabilities / probabilities.max()) ** (1 / max(temperature, 1e-6))
    return Distribution(distribution.ids, weights).normalized()


def _exclude_top_choices(
    settings: Settings, distribution: Distribution, spared: Collection[int]
) -> Distribution:
    """Mix in the distribution that lacks all but the least likely of the top choices (XTC)."""
    probabilities = distribution.probabilities
    above = np.flatnonzero(probabilities >= max(settings.xtc_threshold, _NEGLIGIBLE)).tolist()
    top_choices = [index for index in above if int(distribution.ids[index]) not in spared]
    without = probabilities.copy()
    without[sorted(top_choices, key=probabilities.item)[1:]] = 0
    chance = settings.xtc_probability
    mixed = (1 - chance) * probabilities + chance * without / without.sum()
    return Distribution(distribution.ids, mixed)
