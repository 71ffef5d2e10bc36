"""exllamav2's sampler settings."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from exlkit.compat.tensors import Tensor, as_tensor
from exlkit.compat.tokenizer import Tokenizer
from exlkit.util.errors import RequestError, short_repr


@dataclasses.dataclass(kw_only=True)
class Settings:
    """`ExLlamaV2Sampler.Settings`, with its defaults.

    `post_sampling_hooks` and `dry_max_ngram` are not implemented. A generator raises `RequestError`
    if one of them has been changed, or if an attribute of another name has been set.
    """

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
    mirostat_mu: float | list[float] | None = None
    token_bias: Tensor = None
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
        """Return settings that always pick the likeliest token. Keywords change them."""
        greedy: dict[str, Any] = {
            "temperature": 1.0,
            "token_repetition_penalty": 1.0,
            "top_p": 0.0,
            "top_k": 1,
        }
        return Settings(**(greedy | settings))

    def clone(self) -> "Settings":
        """Return a shallow copy, which shares `token_bias` as exllamav2's does."""
        return copy.copy(self)

    def greedy_clone(self) -> "Settings":
        """Return a copy that picks the likeliest token after penalties, and has no bias."""
        return dataclasses.replace(self, top_k=1, top_p=0.0, token_bias=None)

    def disallow_tokens(self, tokenizer: Tokenizer, tokens: Iterable[int]) -> None:
        """Ban some token ids."""
        if self.token_bias is None:
            self.token_bias = as_tensor(np.zeros(tokenizer.get_vocab_size(), np.float32))
        self.token_bias[list(tokens)] = -np.inf

    def allow_tokens(self, tokenizer: Tokenizer, tokens: Iterable[int | str]) -> None:
        """Allow some tokens, given as ids or as text. If there is no bias yet, ban all others."""
        token_ids = []
        for token in tokens:
            token_id = tokenizer.single_id(token) if isinstance(token, str) else token
            if token_id is None:
                raise RequestError(f"{short_repr(token)} is not one token of this model.")
            token_ids.append(token_id)
        if self.token_bias is None:
            self.token_bias = as_tensor(np.full(tokenizer.get_vocab_size(), -np.inf, np.float32))
        self.token_bias[token_ids] = 0.0
