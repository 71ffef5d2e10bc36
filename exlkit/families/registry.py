"""Finds the family that a config.json belongs to."""

from collections.abc import Iterable

from exlkit.families import (
    cohere,
    cohere2,
    gemma,
    gemma2,
    gemma3,
    glm4,
    granite,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
    starcoder2,
    unverified,
)
from exlkit.families.decoder import Decoder
from exlkit.families.family import Family
from exlkit.families.rope import Rope, read_rope
from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import JsonObject

# Fine-tunes of these four often name one's class and another's `model_type`. As in transformers,
# the `model_type` decides.
_LLAMA_LIKE = (llama.FAMILY, mistral.FAMILY, qwen2.FAMILY, qwen3.FAMILY)
VERIFIED_FAMILIES = (
    *_LLAMA_LIKE,
    cohere.FAMILY,
    cohere2.FAMILY,
    gemma.FAMILY,
    gemma2.FAMILY,
    gemma3.FAMILY,
    glm4.FAMILY,
    granite.FAMILY,
    mixtral.FAMILY,
    phi3.FAMILY,
    qwen2_moe.FAMILY,
    qwen3_moe.FAMILY,
    starcoder2.FAMILY,
)
_FAMILIES = (*VERIFIED_FAMILIES, *unverified.FAMILIES)
_BY_MODEL_TYPE = {family.model_type: family for family in _FAMILIES}
_BY_CLASS_NAME = {name: family for family in _FAMILIES for name in family.class_names}

# Models with images of which exlkit runs the text model alone: the class, the `model_type`, and the
# family of the text model.
_TEXT_ONLY_MODELS = (
    ("Gemma3ForConditionalGeneration", "gemma3", gemma3.FAMILY),
    ("Mistral3ForConditionalGeneration", "mistral3", mistral.FAMILY),
)


def text_only_class(config: JsonObject) -> str | None:
    """Return the model's class if it takes images that exlkit cannot give it, or else None."""
    wrapper = _find_text_only_model(config)
    return wrapper[0] if wrapper else None


def complete_config(config: JsonObject) -> JsonObject:
    """Return the text model's config, with its class, its `model_type` and its family's defaults.

    Raises `CheckpointError` if exlkit does not run the model.
    """
    config = _text_config(config)
    class_name, family = _identify(config)
    names = {"architectures": [class_name], "model_type": family.model_type}
    return family.with_defaults(JsonObject(config.source, {**config.values, **names}))


def read_decoder(config: JsonObject) -> Decoder:
    """Describe the model of a config.json, or raise an error that names the key that is wrong."""
    config = complete_config(config)
    return _BY_MODEL_TYPE[config.get_str("model_type")].describe(config)


def read_ropes(config: JsonObject) -> tuple[Rope, ...]:
    """Return the RoPEs that `Attention.rope_table` indexes, of which the first is the main one.

    The config may be of a family that exlkit does not run. It then gets Llama's defaults.
    """
    if config.has("text_config"):
        wrapper = _find_text_only_model(config)
        config = _text_config(config) if wrapper else config.get_object("text_config")
    family = _BY_MODEL_TYPE.get(str(config.get("model_type")))
    if family is None:
        return (read_rope(config),)
    return family.read_ropes(family.with_defaults(config))


def require_verified(decoder: Decoder, subject: str) -> None:
    """Raise if the model is one that only exllamav2 runs. `subject` is what was asked to run it."""
    if not decoder.is_verified:
        raise CheckpointError(
            f"{subject} does not run {decoder.name}. It runs {_listed(VERIFIED_FAMILIES)}; "
            "this model needs the exllamav2 backend and a GPU."
        )


def _class_name(config: JsonObject) -> str | None:
    class_names = config.get_list("architectures")
    return str(class_names[0]) if class_names else None


def _find_text_only_model(config: JsonObject) -> tuple[str, Family] | None:
    for class_name, model_type, family in _TEXT_ONLY_MODELS:
        if _class_name(config) == class_name or config.get("model_type") == model_type:
            return (class_name, family) if config.has("text_config") else None
    return None


def _text_config(config: JsonObject) -> JsonObject:
    """Return the config of the text model inside Gemma 3 or Mistral3, or any other as it is."""
    wrapper = _find_text_only_model(config)
    if wrapper is None:
        return config
    _, family = wrapper
    text = config.get_object("text_config")
    if text.get_str("model_type", family.model_type) != family.model_type:
        raise text.invalid("model_type", f"{family.model_type} in the text_config of this model")
    values = {
        **text.values,
        "architectures": [family.class_names[0]],
        "model_type": family.model_type,
        "tie_word_embeddings": config.get_bool("tie_word_embeddings", True),
    }
    return JsonObject(config.source, values)


def _identify(config: JsonObject) -> tuple[str, Family]:
    """Return the model's class and family, from `architectures` or else from `model_type`."""
    class_name = _class_name(config)
    model_type = config.get_str("model_type", "")
    family = _BY_CLASS_NAME.get(class_name) if class_name else _BY_MODEL_TYPE.get(model_type)
    if family in _LLAMA_LIKE and model_type:
        named = _BY_MODEL_TYPE.get(model_type)
        family = named if named in _LLAMA_LIKE else None
    if family is None:
        found = f"{class_name or ''} (model_type {short_repr(model_type)})".lstrip()
        raise CheckpointError(
            f"{config.source} describes {found}, which exlkit does not run. "
            f"It runs {_listed(VERIFIED_FAMILIES)}, and on GPUs also "
            f"{_listed(unverified.FAMILIES)}. "
            "With images it runs Qwen2-VL, Qwen2.5-VL, LLaVA and SmolVLM."
        )
    return class_name or family.class_names[0], family


def _listed(families: Iterable[Family]) -> str:
    return ", ".join(family.class_names[0].removesuffix("ForCausalLM") for family in families)
