"""Turns exllamav2's settings into a request's options, and its chunks into sampled tokens."""

import dataclasses
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.compat.filters import FilterChain
from exlkit.compat.sampler import GREEDY_BELOW, Draw, ExllamaSampler
from exlkit.compat.settings import Settings
from exlkit.compat.tensors import Tensor, as_row, as_tensor
from exlkit.compat.tokenizer import Tokenizer
from exlkit.compat.unsupported import not_implemented
from exlkit.generation.options import Options
from exlkit.generation.results import Chunk
from exlkit.model import Model
from exlkit.util.errors import RequestError, errors_as, short_repr
from exlkit.util.keywords import integer, number

_UNIMPLEMENTED = ("post_sampling_hooks", "dry_max_ngram")
_DRY_BREAKERS = tuple('.,!?<>[](){}\n\t"')

_NOT_NEGATIVE = number("a number of 0 or more", lambda value: value >= 0)
_WITHIN_100 = number("a number from -100 to 100", lambda value: abs(value) <= 100)
# `Options` checks the settings that it shares with exllamav2, and these are the rest.
_VALUE_TYPES = {
    "token_repetition_range": integer(-1),
    "token_repetition_decay": integer(0),
    "skew": _WITHIN_100,
    "smoothing_factor": _NOT_NEGATIVE,
    "min_temp": _NOT_NEGATIVE,
    "max_temp": _NOT_NEGATIVE,
    "temp_exponent": _NOT_NEGATIVE,
    "top_a": _NOT_NEGATIVE,
    "tfs": _NOT_NEGATIVE,
    "mirostat_tau": _NOT_NEGATIVE,
    "mirostat_eta": _NOT_NEGATIVE,
}


@dataclass(frozen=True, slots=True)
class Outputs:
    """What a caller wants to know of each token besides its id."""

    probabilities: bool = False
    top_tokens: int = 0
    logits: bool = False


@dataclass(slots=True)
class SampledToken:
    """A token, with whatever `Outputs` asked for."""

    token: int
    probability: float = math.nan
    top: dict[int, float] = dataclasses.field(default_factory=dict)  # probabilities by token id
    logits: NDArray[np.float32] | None = None
    mirostat_mu: float | None = None  # after this token


class Sampling:
    """How one request is sampled. `options` are the ones to start it with.

    exlkit's own sampler serves the settings that it has, since it is much faster. For any other,
    and for filters, `ExllamaSampler` picks each token inside a `logits_processor`.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        settings: Settings,
        outputs: Outputs,
        seed: int | None = None,
        ban_tokens: Sequence[int] = (),
        filters: FilterChain | None = None,
    ) -> None:
        check_settings(settings)
        self._outputs = outputs
        self._filters = filters
        self._sampler: ExllamaSampler | None = None
        # What the processor has recorded ahead of the reader, by position in the sequence.
        self._recorded: dict[int, SampledToken] = {}

        # As in exllamav2, `random.seed` makes a run without a seed repeatable.
        seed = random.getrandbits(63) if seed is None else seed
        bias = _bias_row(settings, ban_tokens, model.info.vocab_size)
        options = _shared_options(settings)
        if filters is not None or _needs_exllama_sampler(settings):
            self._sampler = _exllama_sampler(model, tokenizer, settings, bias, seed)
            options = _shared_options(Settings.greedy(temperature=0))
        else:
            options["seed"] = seed
            options["logit_bias"] = {int(token): bias.item(token) for token in np.flatnonzero(bias)}
            if outputs.probabilities or outputs.top_tokens:
                options["logprobs"] = outputs.top_tokens
                options["logprobs_after_sampling"] = True
        self._options = options

    @property
    def options(self) -> dict[str, Any]:
        if self._sampler is None and not self._outputs.logits:
            return self._options
        return self._options | {"logits_processor": self._process}

    def take(self, chunk: Chunk, position: int) -> SampledToken:
        """Return what is known of a chunk's token, which stands at this position."""
        (token,) = chunk.token_ids
        sampled = self._recorded.pop(position, None) or SampledToken(token)
        sampled.token = token
        for logprob in chunk.logprobs or ():
            sampled.probability = math.exp(logprob.logprob)
            sampled.top = {other: math.exp(value) for other, value in logprob.top.items()}
        return sampled

    def _process(self, token_ids: list[int], logits: NDArray[np.float32]) -> None:
        sampled = SampledToken(token=-1)
        if self._outputs.logits:
            sampled.logits = logits.copy()
        if self._sampler is not None:
            if self._filters is None:
                draw = self._sampler.sample(token_ids, logits)
            else:
                draw = self._filters.sample(self._sampler, token_ids, logits)
            logits.fill(-np.inf)
            logits[draw.token] = 0
            sampled.probability = draw.probability
            sampled.top = _likeliest(draw, self._outputs.top_tokens)
            sampled.mirostat_mu = self._sampler.mirostat_mu
        # After a banned string this replaces the record of a token that was taken back.
        self._recorded[len(token_ids)] = sampled


def check_settings(settings: Settings) -> None:
    """Raise `RequestError` for a setting that is unknown, unimplemented or out of range."""
    if not isinstance(settings, Settings):
        raise RequestError(
            f"gen_settings is {short_repr(settings)}, and should be an exlkit.compat.Settings."
        )
    defaults = vars(Settings())
    for name, value in vars(settings).items():
        if name not in defaults or (name in _UNIMPLEMENTED and value != defaults[name]):
            raise not_implemented(name, f"the setting {name}, which is {short_repr(value)}")
    with errors_as(RequestError):
        for name, value_type in _VALUE_TYPES.items():
            value_type.check(name, getattr(settings, name))
        if settings.cfg_scale is not None:
            _WITHIN_100.check("cfg_scale", settings.cfg_scale)
    Options(**_shared_options(settings))


def as_tensors(
    tokens: Sequence[SampledToken], outputs: Outputs, vocab_size: int
) -> dict[str, Tensor]:
    """Return the tokens' ids and the wanted outputs, each with shape (1, len(tokens), ...).

    The keys are those of the dynamic generator's results.
    """
    tensors = {"token_ids": as_row([sampled.token for sampled in tokens])}
    if outputs.probabilities:
        probabilities = [sampled.probability for sampled in tokens]
        tensors["token_probs"] = as_tensor(np.array([probabilities], np.float32))
    if outputs.top_tokens:
        top_ids = np.zeros((1, len(tokens), outputs.top_tokens), np.int64)
        top_probabilities = np.zeros(top_ids.shape, np.float32)
        for row, sampled in enumerate(tokens):
            top_ids[0, row, : len(sampled.top)] = list(sampled.top)
            top_probabilities[0, row, : len(sampled.top)] = list(sampled.top.values())
        tensors["top_k_probs"] = as_tensor(top_probabilities)
        tensors["top_k_tokens"] = as_tensor(top_ids)
    if outputs.logits:
        logits = np.array([sampled.logits for sampled in tokens], np.float32)
        tensors["logits"] = as_tensor(logits.reshape(1, len(tokens), vocab_size))
    return tensors


def _shared_options(settings: Settings) -> dict[str, Any]:
    """Return the settings that exlkit's own sampler has, under its names."""
    breakers = settings.dry_sequence_breakers
    return {
        "temperature": 0 if settings.temperature < GREEDY_BELOW else settings.temperature,
        "top_k": settings.top_k,
        # exllamav2 switches these two off with 0, and exlkit with 1.
        "top_p": settings.top_p or 1.0,
        "typical_p": settings.typical or 1.0,
        "min_p": settings.min_p,
        "xtc_probability": settings.xtc_probability,
        "xtc_threshold": settings.xtc_threshold,
        "repetition_penalty": settings.token_repetition_penalty,
        "presence_penalty": settings.token_presence_penalty,
        "frequency_penalty": settings.token_frequency_penalty,
        "penalize_prompt": True,
        "dry_multiplier": settings.dry_multiplier,
        "dry_base": settings.dry_base,
        "dry_allowed_length": settings.dry_allowed_length,
        "dry_range": settings.dry_range,
        "dry_sequence_breakers": _DRY_BREAKERS if breakers is None else breakers,
    }


def _needs_exllama_sampler(settings: Settings) -> bool:
    return any(
        (
            settings.token_repetition_range != -1,
            settings.smoothing_factor > 0,
            settings.max_temp > settings.min_temp,
            settings.top_a > 0,
            0 < settings.tfs < 1,
            settings.skew != 0,
            settings.temperature_last,
            settings.mirostat,
            settings.xtc_probability > 0 and settings.xtc_ignore_tokens is not None,
        )
    )


def _exllama_sampler(
    model: Model, tokenizer: Tokenizer, settings: Settings, bias: NDArray[np.float32], seed: int
) -> ExllamaSampler:
    special_ids = model.tokenizer.special_token_ids.union(model.info.chat_eos_token_ids)
    dry_breakers: frozenset[int] = frozenset()
    if settings.dry_multiplier:
        breakers = settings.dry_sequence_breakers
        if breakers is None:
            breakers = _tokens_containing(tokenizer, _DRY_BREAKERS)
        dry_breakers = special_ids.union(breakers)
    xtc_spared = settings.xtc_ignore_tokens
    if xtc_spared is None and settings.xtc_probability:
        xtc_spared = special_ids.union(_tokens_containing(tokenizer, ["\n"]))
    # It runs on the engine's thread, where the caller's later changes must not reach it.
    settings = settings.clone()
    return ExllamaSampler(settings, bias, random.Random(seed), dry_breakers, xtc_spared or ())


def _tokens_containing(tokenizer: Tokenizer, characters: Sequence[str]) -> set[int]:
    wanted = set(characters)
    pieces = tokenizer.get_id_to_piece_list()
    return {token for token, piece in enumerate(pieces) if not wanted.isdisjoint(piece)}


def _bias_row(
    settings: Settings, ban_tokens: Sequence[int], vocab_size: int
) -> NDArray[np.float32]:
    """Return what to add to each logit. exllamav2 pads its own to a multiple of 32."""
    bias = np.zeros(vocab_size, np.float32)
    if settings.token_bias is not None:
        values = np.asarray(settings.token_bias, np.float32).ravel()[:vocab_size]
        bias[: len(values)] = values
    with errors_as(RequestError):
        for token in ban_tokens:
            bias[integer(0, vocab_size - 1).check("A token of ban_tokens", token)] = -np.inf
    return bias


def _likeliest(draw: Draw, count: int) -> dict[int, float]:
    if not count:
        return {}
    distribution = draw.distribution.sorted()
    ids = distribution.ids[:count].tolist()
    return dict(zip(ids, distribution.probabilities[:count].tolist(), strict=True))
