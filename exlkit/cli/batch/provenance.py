"""Says which model and options a record came from, so that two runs are not mixed by mistake."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exlkit.cli import flags
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.util.errors import short_repr
from exlkit.util.files import read_text
from exlkit.util.keywords import keyword_fields

# These decide where and how fast a model runs and how much fits. They are what a user must change
# to resume after running out of memory, so they are not recorded.
_RESOURCE_SETTINGS = {
    *("backend", "context", "cache_tokens", "gpu_split", "tensor_parallel", "cpu_layers"),
    *("ngram_draft", "draft_model", "threads", "reuse_prefix", "progress"),
}
# Every record repeats the description, so a longer value is replaced by its hash.
_MAX_VALUE_CHARACTERS = 100


def describe_run(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return, as JSON values, the model and each value of the command that can change a reply."""
    changed: dict[str, Any] = {}
    if values.get("raw"):
        changed["raw"] = True
    if values.get("system") is not None:
        changed["system"] = values["system"]
    for cls in (Settings, Options):
        # The dataclass gives each value one form, whether it came from a flag or from a config.
        chosen = cls(**flags.pick(dict(values), cls))
        for field in keyword_fields(cls):
            value = getattr(chosen, field.name)
            if value != field.default and field.name not in _RESOURCE_SETTINGS:
                changed[field.name] = value

    template = changed.get("chat_template")
    if template is not None and os.path.isfile(template):  # noqa: PTH113 (it may be long text)
        changed["chat_template"] = read_text(Path(template))
    if "lora" in changed:
        changed["lora"] = _full_location(changed["lora"])
    description = {"model": _full_location(values.get("model"))}
    return description | {name: _abridged(value) for name, value in changed.items()}


def differences(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each value in which two descriptions differ."""
    return [
        f"{name} was {_worded(recorded, name)} and is now {_worded(current, name)}"
        for name in {**recorded, **current}
        if recorded.get(name) != current.get(name)
    ]


def _full_location(model: Any) -> Any:
    """Return a folder's full path, which is the same from any working folder, or the hub name."""
    if model is None:
        return None
    if isinstance(model, Mapping):
        return {name: _full_location(adapter) for name, adapter in model.items()}
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
    return str(folder.resolve()) if os.path.isdir(folder) else model  # noqa: PTH112


def _abridged(value: Any) -> Any:
    text = json.dumps(value, default=str)
    if len(text) > _MAX_VALUE_CHARACTERS:
        return "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]
    return json.loads(text, parse_constant=str)  # a bias of -inf has no number in JSON


def _worded(description: Mapping[str, Any], name: str) -> str:
    value = description.get(name)
    return "the default" if value is None else short_repr(value, limit=200)
