"""Measures how well a model predicts a text, and how far it strays from a reference model."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

import exlkit
from exlkit import ExlkitError, Model
from exlkit.util.progress import ShowProgress, tracked
from kernels_bench.corpus import Corpus
from kernels_bench.variants import Variant

DEFAULT_WINDOW = 1024
KL_PERCENTILES = (50, 90, 99, 99.9)

# The most bytes of logits to ask a model for at once, whatever its vocabulary.
_SLICE_BYTES = 32 << 20
# Beyond this many tokens, the percentiles come from an evenly spaced sample of them.
_MAX_KEPT_DIVERGENCES = 1 << 20
# The settings that belong to the model under test. The reference runs without them.
_NOT_FOR_REFERENCE = ("cache_bits", "lora", "draft_model")

Floats = NDArray[np.float32]


def measure_variant(
    variant: Variant,
    reference: str | None,
    corpus: Corpus,
    max_tokens: int | None,
    progress: ShowProgress,
) -> dict[str, Any]:
    """Load a variant, and the reference if one is named, and return their figures on a text."""
    # A window's logits are fetched in slices, and each slice finds those before it in the cache.
    settings: dict[str, Any] = {**variant.settings, "reuse_prefix": True, "progress": progress}
    with ExitStack() as stack:
        model = stack.enter_context(exlkit.load(variant.folder, **settings))
        window = settings.get("context") or min(model.info.context, DEFAULT_WINDOW)
        reference_model = None
        if reference is not None:
            plain = {key: value for key, value in settings.items() if key not in _NOT_FOR_REFERENCE}
            plain["context"] = window
            reference_model = stack.enter_context(exlkit.load(reference, **plain))
        figures = measure_quality(model, reference_model, corpus, window, max_tokens, progress)
    figures["text"] = corpus.name
    if reference is not None:
        figures["reference"] = reference
    return figures


def measure_quality(
    model: Model,
    reference: Model | None,
    corpus: Corpus,
    window: int,
    max_tokens: int | None = None,
    progress: ShowProgress = False,
) -> dict[str, Any]:
    """Return a model's perplexity on a text, and how it differs from the reference's predictions.

    The text is cut into windows that each start afresh, with a BOS if the model takes one. Every
    token is scored but a window's first, which has nothing before it.
    """
    encode = model.tokenizer.encode if reference is None else _CheckedEncoder(model, reference)
    opening = model.tokenizer.encode("")
    stride = window - len(opening)
    # Counting first is quick, and finds a bad text before hours of scoring.
    token_count = sum(1 for _ in corpus.tokens(encode, max_tokens))
    tokens = corpus.tokens(encode, max_tokens)

    tally = _Tally()
    for _ in tracked(range(0, token_count, stride), "Scoring", progress):
        ids = opening + list(itertools.islice(tokens, stride))
        for start, end in _slices(len(ids) - 1, model.info.vocab_size):
            logits = model.logits(ids[:end], last=end - start)
            if reference is None:
                tally.add(ids[start + 1 : end + 1], logits, None)
            else:
                reference_logits = reference.logits(ids[:end], last=end - start)
                tally.add(ids[start + 1 : end + 1], logits, reference_logits)

    figures = tally.perplexity() | {"window": window}
    if reference is not None:
        figures |= tally.divergence()
    return figures


class _CheckedEncoder:
    """Encodes text for two models, and raises where their tokenizers disagree."""

    def __init__(self, model: Model, reference: Model) -> None:
        self._model = model
        self._reference = reference

    def __call__(self, text: str) -> list[int]:
        ids = self._model.tokenizer.encode(text)
        if ids != self._reference.tokenizer.encode(text):
            raise ExlkitError(
                f"The reference {self._reference.info.path} cuts the text into other tokens than "
                f"{self._model.info.path} does, so their predictions cannot be paired. "
                "Use the model that this one was quantised from."
            )
        return ids


def _slices(positions: int, vocab_size: int) -> Iterator[tuple[int, int]]:
    rows = max(1, _SLICE_BYTES // (4 * vocab_size))
    for start in range(0, positions, rows):
        yield start, min(start + rows, positions)


def _log_softmax(row: Floats) -> Floats:
    shifted: Floats = row - row.max()
    shifted -= math.log(np.exp(shifted).sum(dtype=np.float64))
    return shifted


class _Moments:
    """The running mean and covariance of a few quantities that are measured at each token."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self._sums = np.zeros(width)
        self._products = np.zeros((width, width))

    def add(self, *values: float) -> None:
        self.count += 1
        self._sums += values
        self._products += np.outer(values, values)

    def means(self) -> list[float]:
        return [float(total) / self.count for total in self._sums]

    def standard_error(self, *weights: float) -> float:
        """Return the standard error of the mean of a weighted sum of the quantities."""
        covariance = self._products / self.count - np.outer(self.means(), self.means())
        variance = float(np.array(weights) @ covariance @ np.array(weights))
        return math.sqrt(max(variance, 0.0) / self.count)


class _Tally:
    """The statistics of the tokens that have been scored, in bounded memory."""

    def __init__(self) -> None:
        self._losses = _Moments(1)
        # The reference's loss, and how much higher the model's is.
        self._paired_losses = _Moments(2)
        self._divergences = _Moments(1)
        self._agreements = 0
        self._max_divergence = 0.0
        self._kept_divergences: list[float] = []
        self._keep_every = 1

    def add(self, targets: list[int], logits: Floats, reference_logits: Floats | None) -> None:
        """Score some tokens, given the rows of logits that predict them."""
        for index, target in enumerate(targets):
            logprobs = _log_softmax(logits[index])
            self._losses.add(-float(logprobs[target]))
            if reference_logits is not None:
                self._compare(target, logprobs, _log_softmax(reference_logits[index]))

    def perplexity(self) -> dict[str, Any]:
        if not self._losses.count:
            raise ExlkitError("The text is too short to score. It needs at least two tokens.")
        perplexity = _exp_of_loss(self._losses.means()[0], "model")
        return {
            "perplexity": perplexity,
            "standard_error": self._losses.standard_error(perplexity),
            "tokens": self._losses.count,
        }

    def divergence(self) -> dict[str, Any]:
        reference_loss, excess_loss = self._paired_losses.means()
        reference_perplexity = _exp_of_loss(reference_loss, "reference")
        difference = reference_perplexity * math.expm1(excess_loss)
        # The weights are the derivatives of the difference by the two mean losses.
        error = self._paired_losses.standard_error(difference, reference_perplexity + difference)
        percentiles = {
            f"p{percent}": float(np.percentile(self._kept_divergences, percent))
            for percent in KL_PERCENTILES
        }
        return {
            "kl_divergence": self._divergences.means()[0],
            "kl_divergence_error": self._divergences.standard_error(1),
            "kl_divergence_percentiles": {**percentiles, "max": self._max_divergence},
            "top1_agreement": self._agreements / self._divergences.count,
            "reference_perplexity": reference_perplexity,
            "perplexity_difference": difference,
            "perplexity_difference_error": error,
        }

    def _compare(self, target: int, logprobs: Floats, reference_logprobs: Floats) -> None:
        reference_loss = -float(reference_logprobs[target])
        self._paired_losses.add(reference_loss, -float(logprobs[target]) - reference_loss)
        if logprobs.argmax() == reference_logprobs.argmax():
            self._agreements += 1

        # Models with one tokenizer may pad their vocabularies to different sizes.
        size = min(len(logprobs), len(reference_logprobs))
        log_ratios = reference_logprobs[:size] - logprobs[:size]
        terms = np.exp(reference_logprobs[:size]) * log_ratios
        divergence = max(float(terms.sum(dtype=np.float64)), 0.0)  # rounding can go below 0
        self._max_divergence = max(self._max_divergence, divergence)
        if self._divergences.count % self._keep_every == 0:
            self._kept_divergences.append(divergence)
        self._divergences.add(divergence)
        if len(self._kept_divergences) > _MAX_KEPT_DIVERGENCES:
            del self._kept_divergences[1::2]
            self._keep_every *= 2


def _exp_of_loss(mean_loss: float, subject: str) -> float:
    if math.isnan(mean_loss) or mean_loss > 300:
        raise ExlkitError(f"The mean loss is {mean_loss}. The {subject}'s weights may be damaged.")
    return math.exp(mean_loss)
