"""What a family's module provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from exlkit.families.decoder import Decoder
from exlkit.families.rope import Rope, read_rope
from exlkit.util.files import JsonObject

# For these keys a null switches the feature off, or derives the value from other keys.
_NULLABLE_KEYS = (
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
)


def _read_single_rope(config: JsonObject) -> tuple[Rope, ...]:
    return (read_rope(config),)


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """The models that transformers runs with one class.

    `describe` and `read_ropes` are given a config in which `defaults` have been filled in. The
    first RoPE is the model's main one, which sets its context and which a user's scaling replaces.
    """

    model_type: str
    class_names: tuple[str, ...]  # what `architectures` may say; the first is today's spelling
    defaults: Mapping[str, Any] = field(default_factory=dict)
    describe: Callable[[JsonObject], Decoder]
    read_ropes: Callable[[JsonObject], tuple[Rope, ...]] = _read_single_rope

    def with_defaults(self, config: JsonObject) -> JsonObject:
        """Return the config with this family's value for each key that it leaves out."""
        values = dict(config.values)
        for key, default in self.defaults.items():
            is_null_on_purpose = key in values and key in _NULLABLE_KEYS
            if not config.has(key) and not is_null_on_purpose:
                values[key] = default
        return JsonObject(config.source, values)
