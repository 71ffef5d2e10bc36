"""The options of one request."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exlkit.errors import ExlkitError
from exlkit.files import Fields
from exlkit.keywords import (
    SWITCH,
    Kind,
    check_keywords,
    is_whole,
    keyword,
    number,
    require,
    whole,
)

_FALLBACK_SAMPLING = {"temperature": 0.7, "top_p": 0.95}
_READ_FROM_MODEL = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def _accept_stops(value: Any) -> tuple[str | int, ...]:
    stops = value if isinstance(value, list | tuple | set | frozenset) else [value]
    require(all(isinstance(one, str) or (is_whole(one) and one >= 0) for one in stops))
    return tuple(one if isinstance(one, str) else int(one) for one in stops)


def _accept_biases(value: Any) -> dict[int, float]:
    """JSON and TOML can only write the ids as strings, and repeated flags give pairs."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    require(isinstance(pairs, list) and all(isinstance(one, tuple) for one in pairs))
    for token, bias in pairs:
        require(token.isdecimal() if isinstance(token, str) else is_whole(token) and token >= 0)
        require(isinstance(bias, numbers.Real) and not isinstance(bias, bool))
        require(bias == -math.inf or abs(bias) < 1e30)
    return {int(token): float(bias) for token, bias in pairs}


def _parse_bias(text: str) -> tuple[str, float]:
    token, bias = text.split("=")
    return token, float(bias)


_STOPS = Kind("a string, a token id, or a list of them", _accept_stops, str, "TEXT", repeats=True)
_BIASES = Kind(
    "token ids with the numbers to add to their logits",
    _accept_biases,
    _parse_bias,
    "ID=X",
    repeats=True,
)
_SHARE = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_PENALTY = number("a number from -100 to 100", lambda value: abs(value) <= 100)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """How to generate. A sampling option left as None takes the model's default."""

    max_tokens: int | None = keyword(whole(1), "most tokens to generate (no limit)", short="-n")
    temperature: float | None = keyword(
        number("a number from 0 to 1000", lambda value: 0 <= value <= 1000), "0 is greedy"
    )
    top_k: int | None = keyword(whole(0), "keep the N likeliest tokens; 0 is off")
    top_p: float | None = keyword(_SHARE, "keep the likeliest tokens that add up to X; 1 is off")
    min_p: float | None = keyword(_SHARE, "drop tokens under X times the best one; 0 is off")
    repetition_penalty: float | None = keyword(
        number("a number from 0.01 to 100", lambda value: 0.01 <= value <= 100),
        "divides the logits of tokens in the prompt or reply; 1 is off",
    )
    presence_penalty: float | None = keyword(_PENALTY, "taken once from each token in the reply")
    frequency_penalty: float | None = keyword(
        _PENALTY, "taken for each use of a token in the reply"
    )
    penalize_prompt: bool = keyword(
        SWITCH, "presence and frequency count the prompt too", default=False
    )
    logit_bias: Mapping[int, float] | None = keyword(
        _BIASES, "add to a token's logit; -inf bans it"
    )
    seed: int | None = keyword(whole(-(2**63), 2**64), "makes sampling repeatable")
    stop: str | int | Sequence[str | int] = keyword(
        _STOPS, "also end at this text; may be repeated", default=()
    )
    ignore_eos: bool = keyword(SWITCH, "go on past EOS", default=False)
    decode_special_tokens: bool = keyword(SWITCH, "print special tokens, EOS too", default=False)

    def __post_init__(self) -> None:
        check_keywords(self)

    @property
    def stops(self) -> tuple[str | int, ...]:
        return _accept_stops(self.stop)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Options":
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)


def sampling_defaults(generation_config: Fields) -> tuple[dict[str, float], list[str]]:
    """The defaults of a model, and a warning for each value in its file that cannot be used."""
    defaults, warnings = dict(_FALLBACK_SAMPLING), []
    for name in filter(generation_config.has, _READ_FROM_MODEL):
        try:
            defaults[name] = getattr(Options(**{name: generation_config.get(name)}), name)
        except ExlkitError as error:
            warnings.append(f"{generation_config.file_name}: {error} It is not used.")
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults, warnings
