"""Rotary position embeddings, from every spelling that config.json has had."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.util.errors import CheckpointError, errors_as, short_repr
from exlkit.util.files import JsonObject, is_positive

_KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
_OLD_NAMES = {"su": "longrope", "mrope": "default"}

# The radians a position for each rotating pair, and the factor on the cosines and sines.
Frequencies = tuple[NDArray[np.float64], float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Rope:
    """How a model rotates queries and keys.

    The first `dims` values of each head rotate. The model was trained at `unscaled_length` tokens,
    and its scaling reaches `scaled_length`.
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
    truncate: bool = True  # YaRN's blend starts and ends on whole pairs
    short_factors: tuple[float, ...] = ()  # LongRoPE's divisors within the unscaled length
    long_factors: tuple[float, ...] = ()  # and beyond it
    moving_share: float = 1.0  # "proportional" holds the other pairs still

    @classmethod
    def from_config(cls, config_dict: Mapping[str, Any]) -> "Rope":
        """Return the RoPE that the contents of a config.json describe.

        For Gemma 3, which has two, it is that of the global layers. Raises `CheckpointError` if a
        value is missing or wrong.
        """
        # The families' modules import this one, so it cannot import them when it is loaded.
        from exlkit.families.registry import read_ropes

        if not isinstance(config_dict, Mapping):
            raise CheckpointError(f"The config should be a dict, but is {short_repr(config_dict)}.")
        with errors_as(CheckpointError):
            return read_ropes(JsonObject("config.json", config_dict))[0]

    def frequencies(self, seq_len: int) -> Frequencies:
        """Return each pair's angle for one position, in radians, and the factor on cos and sin.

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
        moving_pairs = int(self.moving_share * self.dims // 2)
        rates[moving_pairs:] = 0
        return rates, self.attention_factor

    def _stretched_share(
        self, pairs: NDArray[np.float64], rates: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Return how much of the scaling each pair takes, from 0 for none to 1 for all."""
        if self.kind == "llama3":
            turns = self.unscaled_length * rates / math.tau
            return np.clip((self.fast_turns - turns) / (self.fast_turns - self.slow_turns), 0, 1)
        if self.kind == "yarn":
            first = self._pair_that_turns(self.fast_turns)
            last = self._pair_that_turns(self.slow_turns)
            if self.truncate:
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, self.dims - 1)
            blend_length = 0.001 if last == first else last - first
            return np.clip((pairs - first) / blend_length, 0, 1)
        return np.ones_like(pairs)

    def _pair_that_turns(self, turns: float) -> float:
        """Return the fractional index of the pair that turns so often in the unscaled length."""
        return self.dims / 2 * math.log(self.unscaled_length / (turns * math.tau), self.theta)

    def __str__(self) -> str:
        scaling = "no scaling" if self.kind == "default" else f"{self.kind} x{self.factor:g}"
        return f"{scaling}, theta {self.theta:.7g}"


def read_rope(config: JsonObject, old_names: Mapping[str, str] | None = None) -> Rope:
    """Read the RoPE of a text model's config.

    `old_names` maps a family's own former names for kinds of scaling to today's.
    """
    parameters = _merged_parameters(config)
    kind = parameters.get_str("rope_type", "default")
    kind = {**_OLD_NAMES, **(old_names or {})}.get(kind, kind)
    if kind not in _KINDS:
        raise CheckpointError(
            f"{config.source} asks for RoPE scaling of kind {short_repr(kind)}. "
            f"exlkit knows {', '.join(_KINDS)}."
        )

    head_dim = read_head_dim(config)
    share = parameters.get_positive("partial_rotary_factor", 1.0)
    dims = head_dim if kind == "proportional" else int(head_dim * share)
    if share > 1 or dims < 4 or dims % 2:
        raise CheckpointError(
            f"{config.source}: head_dim {head_dim} and partial_rotary_factor {share:g} rotate "
            f"{dims} dimensions. That should be an even number from 4 to head_dim."
        )
    theta = parameters.get_positive("rope_theta", 10000.0)
    if theta <= 1:
        raise parameters.invalid("rope_theta", "a number above 1")
    length = config.get_int("max_position_embeddings", 2048)
    plain = Rope(kind=kind, theta=theta, dims=dims, unscaled_length=length, scaled_length=length)
    if kind == "default":
        return plain
    if kind == "proportional":
        return replace(plain, factor=parameters.get_positive("factor", 1.0), moving_share=share)
    return _with_scaling(plain, parameters)


def read_head_dim(config: JsonObject) -> int:
    """Return the width of an attention head, which older configs leave to be derived."""
    if config.has("head_dim"):
        return config.get_int("head_dim")
    return config.get_int("hidden_size") // config.get_int("num_attention_heads")


def with_overrides(
    rope: Rope, *, scale: float | None, alpha: float | None, yarn: float | None
) -> Rope:
    """Apply a user's settings: `scale` or `yarn` replaces the scaling, and `alpha` raises theta."""
    factor = yarn if scale is None else scale
    if factor is not None:
        rope = Rope(
            kind="yarn" if scale is None else "linear",
            theta=rope.theta,
            dims=rope.dims,
            factor=factor,
            attention_factor=_yarn_gain(factor) if scale is None else 1.0,
            unscaled_length=rope.unscaled_length,
            scaled_length=max(1, round(rope.unscaled_length * factor)),
            moving_share=rope.moving_share,
        )
    if alpha is not None:
        rope = replace(rope, theta=rope.theta * _ntk_multiplier(alpha, rope.dims))
    return rope


def _merged_parameters(config: JsonObject) -> JsonObject:
    """Merge the three places that RoPE settings live in. `rope_scaling` wins, key by key."""
    merged = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        table = _without_nulls(config.get_object(key).values)
        if any(isinstance(value, Mapping) for value in table.values()):
            raise config.invalid(key, "one set of parameters for all layers")
        if "type" in table:
            table.setdefault("rope_type", table["type"])
        merged |= table
    if "factor" in merged and "rope_type" not in merged:
        raise CheckpointError(
            f"{config.source} gives a RoPE factor but no kind of scaling. "
            'Add one beside it, such as "rope_type": "linear".'
        )
    if config.has("original_max_position_embeddings"):
        merged["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
    return JsonObject(config.source, _without_nulls(merged))


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _with_scaling(plain: Rope, parameters: JsonObject) -> Rope:
    """Add the parameters of its kind of scaling to a RoPE that has the config's length."""
    length = plain.scaled_length
    if plain.kind == "dynamic":
        factor = parameters.get_positive("factor")
        return replace(plain, factor=factor, scaled_length=round(length * factor))
    if plain.kind == "linear":
        # Files differ on whether their length is before or after scaling. Taking it as after never
        # runs a model past what it was trained for.
        factor = parameters.get_positive("factor")
        implied_length = max(1, round(length / factor))
        unscaled = parameters.get_int("original_max_position_embeddings", implied_length)
        return replace(plain, factor=factor, unscaled_length=unscaled)

    unscaled = parameters.get_int("original_max_position_embeddings", length, least=2)
    implied_factor = None if plain.kind == "llama3" else length / unscaled
    factor = parameters.get_positive("factor", implied_factor)
    scaled = replace(plain, factor=factor, unscaled_length=unscaled)
    if plain.kind == "llama3":
        return _with_llama3(scaled, parameters)
    if plain.kind == "longrope":
        return _with_longrope(scaled, parameters)
    return _with_yarn(scaled, parameters)


def _with_llama3(rope: Rope, parameters: JsonObject) -> Rope:
    slow = parameters.get_positive("low_freq_factor")
    fast = parameters.get_positive("high_freq_factor")
    if fast <= slow:
        raise parameters.invalid("high_freq_factor", f"above low_freq_factor, which is {slow:g}")
    return replace(rope, slow_turns=slow, fast_turns=fast)


def _with_longrope(rope: Rope, parameters: JsonObject) -> Rope:
    gain = math.sqrt(1 + math.log(rope.factor, rope.unscaled_length)) if rope.factor > 1 else 1.0
    return replace(
        rope,
        attention_factor=parameters.get_positive("attention_factor", gain),
        short_factors=_pair_factors(parameters, "short_factor", rope.dims),
        long_factors=_pair_factors(parameters, "long_factor", rope.dims),
    )


def _with_yarn(rope: Rope, parameters: JsonObject) -> Rope:
    # As in transformers, a 0 in `mscale` or in a beta counts as absent.
    gain = _yarn_gain(rope.factor)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        gain = _yarn_gain(rope.factor, parameters.get_positive("mscale"))
        gain /= _yarn_gain(rope.factor, parameters.get_positive("mscale_all_dim"))
    if parameters.get("beta_slow"):
        rope = replace(rope, slow_turns=parameters.get_positive("beta_slow"))
    if parameters.get("beta_fast"):
        rope = replace(rope, fast_turns=parameters.get_positive("beta_fast"))
    return replace(
        rope,
        scaled_length=max(rope.scaled_length, round(rope.unscaled_length * rope.factor)),
        attention_factor=parameters.get_positive("attention_factor", gain),
        truncate=parameters.get_bool("truncate", True),
    )


def _pair_factors(parameters: JsonObject, key: str, dims: int) -> tuple[float, ...]:
    factors = parameters.get_list(key)
    if len(factors) != dims // 2 or not all(map(is_positive, factors)):
        raise parameters.invalid(key, f"a list of {dims // 2} numbers above 0")
    return tuple(map(float, factors))


def _ntk_multiplier(alpha: float, dims: int) -> float:
    """Return what theta is multiplied by, so that the slowest pair turns `alpha` times slower."""
    return float(alpha ** (dims / (dims - 2)))


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0
