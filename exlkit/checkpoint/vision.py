"""Vision-language checkpoints: the text model inside one, and what is left for the tower."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import JsonObject

# The class named in `architectures`, its `model_type`, and its usual image token.
_FAMILIES = {
    "Qwen2VLForConditionalGeneration": ("qwen2_vl", 151655),
    "Qwen2_5_VLForConditionalGeneration": ("qwen2_5_vl", 151655),
    "LlavaForConditionalGeneration": ("llava", 32000),
    "LlavaNextForConditionalGeneration": ("llava_next", 32000),
    "Idefics3ForConditionalGeneration": ("idefics3", 128257),
}
# LLaVA's files leave out whatever equals transformers' defaults.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | _MISTRAL,
    "qwen2": {},
    "qwen3": {},
}
# What the text model's tensors start with in these files, and in a plain one.
_TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_TEXT_TENSORS = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Vision:
    name: str
    kind: str
    image_token_id: int
    rope_sections: tuple[int, ...]  # M-RoPE's pairs for time, height and width; else empty


def split_config(config: JsonObject) -> tuple[JsonObject, Vision | None]:
    """The text model's config, as if it stood alone."""
    names = [str(name) for name in config.get_list("architectures")]
    names = names or [
        name for name, (kind, _) in _FAMILIES.items() if kind == config.get("model_type")
    ]
    if not names or names[0] not in _FAMILIES:
        return config, None
    kind, usual_token = _FAMILIES[names[0]]
    is_qwen = kind.startswith("qwen")
    text = config.get_object("text_config") if config.has("text_config") or not is_qwen else config
    family = "qwen2" if is_qwen else text.get_str("model_type", "llama")
    tower = config.get_object("vision_config").get("model_type")
    if family not in _TEXT_DEFAULTS or tower == "pixtral":
        raise ExlkitError(
            f"{config.source} describes {names[0]} with a {short_repr(family)} text model and a "
            f"{short_repr(tower)} tower, which exlkit does not run."
        )
    values = _TEXT_DEFAULTS[family] | ({"rope_theta": 1e6} if is_qwen else {}) | dict(text.values)
    values |= {"model_type": family, "architectures": None, "vision_config": None}
    values["tie_word_embeddings"] = any(
        one.get_bool("tie_word_embeddings", False) for one in (config, text)
    )
    token_key = "image_token_index" if config.has("image_token_index") else "image_token_id"
    vision = Vision(
        name=names[0],
        kind=kind,
        image_token_id=config.get_int(token_key, usual_token, least=0),
        rope_sections=_rope_sections(text) if is_qwen else (),
    )
    return JsonObject(config.source, values), vision


def plain_name(stored: str) -> str:
    """A text tensor's name in a plain model. Others keep theirs."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if stored.startswith(prefix):
            return plain + stored.removeprefix(prefix)
    return stored


def tower_names(entries: Mapping[str, object]) -> list[str]:
    return [name for name in entries if not name.startswith(_TEXT_TENSORS)]


def _rope_sections(text: JsonObject) -> tuple[int, ...]:
    rope = text.get_object("rope_scaling" if text.has("rope_scaling") else "rope_parameters")
    sections = rope.get_list("mrope_section") or [16, 24, 24]
    if len(sections) != 3 or not all(
        type(count) is int and 0 <= count < 1024 for count in sections
    ):
        raise rope.invalid("mrope_section", "three whole numbers")
    return tuple(sections)
