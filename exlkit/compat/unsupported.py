"""Makes sure that nothing which exllamav2 would act on is ignored in silence."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from exlkit.model import Model
from exlkit.util.errors import RequestError, short_repr

_DRAFTING = "Pass ngram_draft or draft_model to exlkit.load."
_IMAGES = "Give a DynamicJob the embeddings that a VisionTower makes."
_ADVICE = {
    "cache": "exlkit.load makes the cache.",
    "tokenizer": "Use the generator's own, which is generator.tokenizer.",
    "max_seq_len": "Pass context to exlkit.load.",
    "draft_model": _DRAFTING,
    "draft_cache": _DRAFTING,
    "use_ngram_draft": _DRAFTING,
    "speculative_ngram": _DRAFTING,
    "filters": "Pass them to a DynamicJob, or use schema, regex or grammar of Model.stream.",
    "cfg_scale": "Give a DynamicJob a pair of prompts, or use negative_prompt of Model.stream.",
    "post_sampling_hooks": "Use the option logits_processor of Model.stream.",
    "embeddings": _IMAGES,
    "input_embeddings": _IMAGES,
}


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise for each of these unimplemented arguments, unless its value switches it off."""
    for name, value in arguments.items():
        # This one acts only on filters, which are refused wherever it is.
        if name != "filter_prefer_eos" and not _is_off(value):
            raise not_implemented(name, f"the argument {name} here")


def not_implemented(name: str, description: str) -> RequestError:
    """Return the error for an argument or a setting, which says what to use in its place."""
    advice = _ADVICE.get(name, "Leave it out.")
    return RequestError(f"exlkit does not implement {description}. {advice}")


def adapter_name(model: Model, loras: object) -> str | None:
    """Return the adapter that `loras` chooses: None, a name, or a list of at most one name."""
    names = loras if isinstance(loras, list | tuple) else [loras]
    if loras is None or not names:
        return None
    if len(names) > 1 or not isinstance(names[0], str):
        raise RequestError(
            f"loras is {short_repr(loras)}, and should be the name of one adapter. Load it with "
            'exlkit.load(lora={"NAME": PATH}).'
        )
    model.encode([0], adapter=names[0])  # raises if there is no such adapter
    return names[0]


class WarnsOfIgnoredAttributes:
    """Warns when a program sets a public attribute that the class never reads."""

    _SETTABLE: ClassVar[frozenset[str]] = frozenset()

    def __setattr__(self, name: str, value: object) -> None:
        is_ignored = not name.startswith("_") and name not in self._SETTABLE
        if is_ignored and not _is_off(value):
            message = f"Setting {name} has no effect in exlkit. {_ADVICE.get(name, '')}"
            warnings.warn(message.strip(), stacklevel=2)
        super().__setattr__(name, value)


def _is_off(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_off, value))
    return value is None or (isinstance(value, int) and value == 0)
