"""Vision-language checkpoints: the text model inside one, and what is left for the tower."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import JsonObject

# For each class that `architectures` may name: its `model_type`, and its usual image token.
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
# How the names of the text model's tensors start in these files, and how in a text-only one.
_TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_TEXT_TENSORS = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Vision:
    """What a config says about a model's images."""

    name: str  # The model's class in transformers.
    kind: str  # Its `model_type`.
    image_token_id: int
    # How many of a head's rotated pairs M-RoPE gives to time, height and width. Empty without it.
    rope_sections: tuple[int, ...]


def split_config(config: JsonObject) -> tuple[JsonObject, Vision | None]:
    """Return the text model's config as if it stood alone, and what it says about images.

    The config of a model that takes no images is returned as it is, with None.
    """
    class_name = _vision_class(config)
    if class_name is None:
        return config, None
    kind, usual_token_id = _FAMILIES[class_name]
    is_qwen = kind.startswith("qwen")
    # Qwen's first files have the text model's settings at the top level.
    is_flat = is_qwen and not config.has("text_config")
    text = config if is_flat else config.get_object("text_config")
    text_type = "qwen2" if is_qwen else text.get_str("model_type", "llama")
    tower_type = config.get_object("vision_config").get("model_type")
    if text_type not in _TEXT_DEFAULTS or tower_type == "pixtral":
        raise CheckpointError(
            f"{config.source} describes {class_name} with a {short_repr(text_type)} text model and "
            f"a {short_repr(tower_type)} tower, which exlkit does not run."
        )

    values = dict(_TEXT_DEFAULTS[text_type])
    if is_qwen:
        values["rope_theta"] = 1e6
    values.update(text.values)
    values.update(model_type=text_type, architectures=None, vision_config=None)
    values["tie_word_embeddings"] = any(
        level.get_bool("tie_word_embeddings", False) for level in (config, text)
    )
    token_key = "image_token_index" if config.has("image_token_index") else "image_token_id"
    vision = Vision(
        name=class_name,
        kind=kind,
        image_token_id=config.get_int(token_key, usual_token_id, least=0),
        rope_sections=_rope_sections(text) if is_qwen else (),
    )
    return JsonObject(config.source, values), vision


def plain_name(stored: str) -> str:
    """Return the name that a text model's tensor has in a text-only file. Others keep theirs."""
    for prefix, plain_prefix in _TEXT_PREFIXES.items():
        if stored.startswith(prefix):
            return plain_prefix + stored.removeprefix(prefix)
    return stored


def tower_names(entries: Mapping[str, object]) -> list[str]:
    """Return those of the plain names that are not the text model's: the tower and projector."""
    return [name for name in entries if not name.startswith(_TEXT_TENSORS)]


def _vision_class(config: JsonObject) -> str | None:
    """Return the vision-language class that a config names, or implies by its `model_type`."""
    architectures = config.get_list("architectures")
    if architectures:
        class_name = str(architectures[0])
        return class_name if class_name in _FAMILIES else None
    for class_name, (kind, _) in _FAMILIES.items():
        if kind == config.get("model_type"):
            return class_name
    return None


def _rope_sections(text: JsonObject) -> tuple[int, ...]:
    rope = text.get_object("rope_scaling" if text.has("rope_scaling") else "rope_parameters")
    sections = rope.get_list("mrope_section") or [16, 24, 24]
    are_counts = all(type(count) is int and 0 <= count < 1024 for count in sections)
    if len(sections) != 3 or not are_counts:
        raise rope.invalid("mrope_section", "three whole numbers")
    return tuple(sections)
