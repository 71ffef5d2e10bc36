"""Reads a model's sampling defaults from generation_config.json, and warns of what it leaves."""

from collections.abc import Collection
from typing import Any

from exlkit.generation.options import Options
from exlkit.util.errors import RequestError, short_repr
from exlkit.util.files import JsonObject

_FALLBACK_SAMPLING = {"temperature": 0.7, "top_p": 0.95}

# The fields that become the defaults of the options of the same name.
SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

# Every other field that changes a reply in transformers: the values at which it has no effect, and
# the option that does its job here, if one does. Fields that only tune beam search or assisted
# decoding are left out, since they have no effect by themselves.
UNUSED_FIELDS: dict[str, tuple[Collection[Any], str | None]] = {
    "max_new_tokens": ((), "max_tokens"),
    "max_length": ((), "max_tokens"),
    "min_new_tokens": ((0,), "min_tokens"),
    "min_length": ((0,), "min_tokens"),
    "max_time": ((), None),
    "stop_strings": (([],), "stop"),
    "num_beams": ((1,), None),
    "penalty_alpha": ((0,), None),
    "dola_layers": ((), None),
    "guidance_scale": ((1,), None),
    "top_h": ((), "logits_processor"),
    "epsilon_cutoff": ((0,), "logits_processor"),
    "eta_cutoff": ((0,), "logits_processor"),
    "encoder_repetition_penalty": ((1,), "logits_processor"),
    "no_repeat_ngram_size": ((0,), "dry_multiplier"),
    "encoder_no_repeat_ngram_size": ((0,), "dry_multiplier"),
    "exponential_decay_length_penalty": ((), "logits_processor"),
    "bad_words_ids": (([],), "banned_strings"),
    "force_words_ids": (([],), "regex"),
    "constraints": (([],), "regex"),
    "suppress_tokens": (([],), "logit_bias"),
    "begin_suppress_tokens": (([],), "logits_processor"),
    "sequence_bias": (([], {}), "logit_bias"),
    "forced_bos_token_id": ((), "logits_processor"),
    "forced_eos_token_id": ((), "logits_processor"),
    "token_healing": ((False,), "token_healing"),
    "watermarking_config": ((), "logits_processor"),
}
_LENGTH_LIMITS = ("max_new_tokens", "max_length")


def sampling_defaults(config: JsonObject, context: int) -> tuple[dict[str, float], list[str]]:
    """Return a model's sampling defaults, and a warning for each field that is not followed."""
    defaults = dict(_FALLBACK_SAMPLING)
    warnings = []
    for name in filter(config.has, SAMPLING_FIELDS):
        try:
            defaults[name] = getattr(Options(**{name: config.get(name)}), name)
        except RequestError as error:
            warnings.append(f"{config.file_name}: {error} It is not used.")
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults, warnings + _unused_field_warnings(config, context)


def _unused_field_warnings(config: JsonObject, context: int) -> list[str]:
    warnings = []
    for name, (inert_values, option) in UNUSED_FIELDS.items():
        value = config.get(name)
        if value is None or value in inert_values:
            continue
        if name in _LENGTH_LIMITS and isinstance(value, int) and value >= context:
            continue  # the context ends a reply first
        warning = f"{config.file_name} sets {name} to {short_repr(value)}, which is not applied."
        if option is not None:
            warning += f" The nearest option is {option}."
        warnings.append(warning)
    return warnings
