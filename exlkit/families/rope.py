"""Rotary position embeddings, from every spelling that config.json has had."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import JsonObject, is_positive

_KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
_OLD_NAMES = {"su": "longrope", "mrope": "default"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Rope:
    """How a model rotates queries and keys.

    `dims` of each head rotate. The model was trained at `unscaled_length`, and its scaling reaches
    `scaled_length`.
    """

    kind: str = "default"
    theta: float
    dims: int
    factor: float = 1.0
    attention_factor: float = 1.0
    unscaled_length: int
    scaled_length: int
    # YaRN and Llama 3 stretch the pairs that turn fewer than `slow_turns` times in the unscaled
    # length, leave those that turn more than `fast_turns` times, and blend between.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    truncate: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    moving_share: float = 1.0  # "proportional" holds the other pairs still

    @classmethod
    def from_config(cls, config_dict: Mapping[str, Any]) -> "Rope":
        """Reads the contents of a config.json."""
        if not isinstance(config_dict, Mapping):
            raise ExlkitError(f"The config should be a dict, but is {short_repr(config_dict)}.")
        return read_rope(JsonObject("config.json", config_dict))

    def frequencies(self, seq_len: int) -> tuple[NDArray[np.float64], float]:
        """Radians a position for each pair, and the factor on cos and sin.

        Only dynamic NTK and LongRoPE depend on `seq_len`, the number of positions in use.
        """
        theta = self.theta
        if self.kind == "dynamic":
            overrun = max(seq_len / self.unscaled_length, 1.0)
            theta *= _ntk_multiplier(1 + self.factor * (overrun - 1), self.dims)
        pairs = np.arange(self.dims // 2, dtype=np.float64)
        rates = theta ** (-2 * pairs / self.dims)
        if self.kind == "longrope":
            rates /= self.long_factors if seq_len > self.unscaled_length else self.short_factors
        elif self.kind != "dynamic":
            stretched = self._stretched_share(pairs, rates)
            rates *= 1 - stretched + stretched / self.factor
        rates[int(self.moving_share * self.dims // 2) :] = 0
        return rates, self.attention_factor

    def _stretched_share(
        self, pairs: NDArray[np.float64], rates: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        if self.kind == "llama3":
            turns = self.unscaled_length * rates / math.tau
            return np.clip((self.fast_turns - turns) / (self.fast_turns - self.slow_turns), 0, 1)
        if self.kind == "yarn":
            first, last = (
                self.dims / 2 * math.log(self.unscaled_length / (turns * math.tau), self.theta)
                for turns in (self.fast_turns, self.slow_turns)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.dims - 1)
            return np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return np.ones_like(pairs)

    def __str__(self) -> str:
        scaling = "no scaling" if self.kind == "default" else f"{self.kind} x{self.factor:g}"
        return f"{scaling}, theta {self.theta:.7g}"


def read_rope(config: JsonObject) -> Rope:
    if config.has("text_config"):
        config = config.get_object("text_config")
    rope = _merged_parameters(config)
    kind = rope.get_str("rope_type" if rope.has("rope_type") else "type", "default")
    kind = _OLD_NAMES.get(kind, kind)
    if kind not in _KINDS:
        raise ExlkitError(
            f"{config.source} asks for RoPE scaling of kind {short_repr(kind)}. "
            f"exlkit knows {', '.join(_KINDS)}."
        )

    head_dim = read_head_dim(config)
    share = rope.get_positive("partial_rotary_factor", 1.0)
    dims = head_dim if kind == "proportional" else int(head_dim * share)
    if share > 1 or dims < 4 or dims % 2:
        raise ExlkitError(
            f"{config.source}: head_dim {head_dim} and partial_rotary_factor {share:g} rotate "
            f"{dims} dimensions. That should be an even number from 4 to head_dim."
        )
    if (theta := rope.get_positive("rope_theta", 10000.0)) <= 1:
        raise rope.invalid("rope_theta", "a number above 1")
    length = config.get_int("max_position_embeddings", 2048)
    plain = Rope(kind=kind, theta=theta, dims=dims, unscaled_length=length, scaled_length=length)
    if kind == "proportional":
        return dataclasses.replace(
            plain, factor=rope.get_positive("factor", 1.0), moving_share=share
        )
    return plain if kind == "default" else _with_scaling(plain, rope)


def read_head_dim(config: JsonObject) -> int:
    if config.has("head_dim") or config.get("model_type") == "qwen3":
        return config.get_int("head_dim", 128)
    return config.get_int("hidden_size") // config.get_int("num_attention_heads")


def with_overrides(
    rope: Rope, *, scale: float | None, alpha: float | None, yarn: float | None
) -> Rope:
    """`scale` and `yarn` replace the file's scaling. `alpha` raises theta on top of any."""
    if (factor := scale or yarn) is not None:
        rope = Rope(
            kind="linear" if scale else "yarn",
            theta=rope.theta,
            dims=rope.dims,
            factor=factor,
            attention_factor=_yarn_gain(factor) if yarn else 1.0,
            unscaled_length=rope.unscaled_length,
            scaled_length=max(1, round(rope.unscaled_length * factor)),
            moving_share=rope.moving_share,
        )
    if alpha is not None:
        rope = dataclasses.replace(rope, theta=rope.theta * _ntk_multiplier(alpha, rope.dims))
    return rope


def _merged_parameters(config: JsonObject) -> JsonObject:
    """One table from the three places that settings live in, by transformers' precedence."""
    merged = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        given = {k: v for k, v in config.get_object(key).values.items() if v is not None}
        if any(isinstance(value, Mapping) for value in given.values()):
            raise config.invalid(key, "one set of parameters for all layers")
        if "type" in given:
            given.setdefault("rope_type", given["type"])
        merged |= given
    if "factor" in merged and "rope_type" not in merged:
        raise ExlkitError(
            f"{config.source} gives a RoPE factor but no kind of scaling. "
            'Add one beside it, such as "rope_type": "linear".'
        )
    if config.has("original_max_position_embeddings"):
        merged["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
    return JsonObject(
        config.source, {key: value for key, value in merged.items() if value is not None}
    )


def _with_scaling(plain: Rope, rope: JsonObject) -> Rope:
    kind, length = plain.kind, plain.scaled_length
    if kind == "dynamic":
        factor = rope.get_positive("factor")
        return dataclasses.replace(plain, factor=factor, scaled_length=round(length * factor))
    if kind == "linear":
        # Files differ on whether their length is before or after scaling. Taking it as after never
        # runs a model past what it was trained for.
        factor = rope.get_positive("factor")
        unscaled = rope.get_int("original_max_position_embeddings", max(1, round(length / factor)))
        return dataclasses.replace(plain, factor=factor, unscaled_length=unscaled)

    unscaled = rope.get_int("original_max_position_embeddings", length, least=2)
    factor = rope.get_positive("factor", None if kind == "llama3" else length / unscaled)
    scaled = dataclasses.replace(plain, factor=factor, unscaled_length=unscaled)
    if kind == "llama3":
        slow, fast = rope.get_positive("low_freq_factor"), rope.get_positive("high_freq_factor")
        if fast <= slow:
            raise rope.invalid("high_freq_factor", f"above low_freq_factor, which is {slow:g}")
        return dataclasses.replace(scaled, slow_turns=slow, fast_turns=fast)
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(factor, unscaled)) if factor > 1 else 1.0
        return dataclasses.replace(
            scaled,
            attention_factor=rope.get_positive("attention_factor", gain),
            short_factors=_pair_factors(rope, "short_factor", plain.dims),
            long_factors=_pair_factors(rope, "long_factor", plain.dims),
        )
    gain = _yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = _yarn_gain(factor, rope.get_positive("mscale"))
        gain /= _yarn_gain(factor, rope.get_positive("mscale_all_dim"))
    return dataclasses.replace(
        scaled,
        scaled_length=max(length, round(unscaled * factor)),
        attention_factor=rope.get_positive("attention_factor", gain),
        slow_turns=rope.get_positive("beta_slow") if rope.get("beta_slow") else plain.slow_turns,
        fast_turns=rope.get_positive("beta_fast") if rope.get("beta_fast") else plain.fast_turns,
        truncate=rope.get_bool("truncate", True),
    )


def _pair_factors(rope: JsonObject, key: str, dims: int) -> tuple[float, ...]:
    factors = rope.get_list(key)
    if len(factors) != dims // 2 or not all(map(is_positive, factors)):
        raise rope.invalid(key, f"a list of {dims // 2} numbers above 0")
    return tuple(map(float, factors))


def _ntk_multiplier(alpha: float, dims: int) -> float:
    return float(alpha ** (dims / (dims - 2)))


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0
