"""exllamav2's sampler settings."""

import copy
import dataclasses
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from exlkit.compat.tensors import as_tensor
from exlkit.compat.tokenizer import Tokenizer
from exlkit.util.errors import ExlkitError

# Settings that exlkit does not implement. Only their defaults are accepted.
_UNSUPPORTED = (
    "token_repetition_range",
    "token_repetition_decay",
    "smoothing_factor",
    "min_temp",
    "max_temp",
    "top_a",
    "tfs",
    "skew",
    "temperature_last",
    "mirostat",
    "cfg_scale",
    "post_sampling_hooks",
    "dry_max_ngram",
    "xtc_ignore_tokens",
)
_SAME_NAME = (
    "dry_multiplier",
    "dry_base",
    "dry_allowed_length",
    "dry_range",
    "xtc_probability",
    "xtc_threshold",
)
_DRY_BREAKERS = list('.,!?<>[](){}\n\t"')


@dataclasses.dataclass(kw_only=True)
class Settings:
    """`ExLlamaV2Sampler.Settings`, with its defaults."""

    token_repetition_penalty: float = 1.025
    token_repetition_range: int = -1
    token_repetition_decay: int = 0
    token_frequency_penalty: float = 0.0
    token_presence_penalty: float = 0.0
    temperature: float = 0.8
    smoothing_factor: float = 0.0
    min_temp: float = 0.0
    max_temp: float = 0.0
    temp_exponent: float = 1.0
    top_k: int = 50
    top_p: float = 0.8
    top_a: float = 0.0
    min_p: float = 0.0
    tfs: float = 0.0
    typical: float = 0.0
    skew: float = 0.0
    temperature_last: bool = False
    mirostat: bool = False
    mirostat_tau: float = 1.5
    mirostat_eta: float = 0.1
    mirostat_mu: float | None = None
    token_bias: Any = None
    cfg_scale: float | None = None
    post_sampling_hooks: list[Any] = dataclasses.field(default_factory=list)
    dry_allowed_length: int = 2
    dry_base: float = 1.75
    dry_multiplier: float = 0.0
    dry_sequence_breakers: set[int] | None = None
    dry_range: int = 0
    dry_max_ngram: int = 20
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    xtc_ignore_tokens: frozenset[int] | None = None

    @staticmethod
    def greedy(**settings: Any) -> "Settings":
        plain: dict[str, Any] = {
            "temperature": 1.0,
            "token_repetition_penalty": 1.0,
            "top_p": 0.0,
            "top_k": 1,
        }
        return Settings(**(plain | settings))

    def clone(self) -> "Settings":
        return copy.copy(self)

    def greedy_clone(self) -> "Settings":
        return dataclasses.replace(self, top_k=1, top_p=0.0, token_bias=None)

    def disallow_tokens(self, tokenizer: "Tokenizer", tokens: Iterable[int]) -> None:
        if self.token_bias is None:
            self.token_bias = as_tensor(np.zeros(tokenizer.get_vocab_size(), np.float32))
        self.token_bias[list(tokens)] = -np.inf

    def allow_tokens(self, tokenizer: "Tokenizer", tokens: Iterable[int | str]) -> None:
        ids = [tokenizer.single_id(one) if isinstance(one, str) else one for one in tokens]
        if self.token_bias is None:
            self.token_bias = as_tensor(np.full(tokenizer.get_vocab_size(), -np.inf, np.float32))
        self.token_bias[ids] = 0.0


def as_options(settings: Settings, ban_tokens: Sequence[int], vocab_size: int) -> dict[str, Any]:
    defaults = vars(Settings())
    for name, value in vars(settings).items():
        if name not in defaults or (name in _UNSUPPORTED and value != defaults[name]):
            raise ExlkitError(f"exlkit does not implement the setting {name}, which is {value}.")
    bias = np.asarray([] if settings.token_bias is None else settings.token_bias)[:vocab_size]
    biases = {int(token): float(bias[token]) for token in np.flatnonzero(bias)}
    breakers = settings.dry_sequence_breakers
    return {
        "temperature": settings.temperature if settings.temperature >= 0.01 else 0,
        "top_k": settings.top_k,
        "top_p": settings.top_p or 1.0,
        "min_p": settings.min_p,
        "typical_p": settings.typical or 1.0,
        **{name: getattr(settings, name) for name in _SAME_NAME},
        "dry_sequence_breakers": _DRY_BREAKERS if breakers is None else breakers,
        "repetition_penalty": settings.token_repetition_penalty,
        "presence_penalty": settings.token_presence_penalty,
        "frequency_penalty": settings.token_frequency_penalty,
        "penalize_prompt": True,
        "logit_bias": biases | dict.fromkeys(ban_tokens, -np.inf),
        "seed": random.getrandbits(63),  # as there, random.seed() makes a run repeatable
        "ignore_eos": True,
    }
