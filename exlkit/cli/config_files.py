"""Reads the TOML files of --config."""

import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from exlkit.cli import file_values
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, did_you_mean, error_context
from exlkit.util.files import read_text
from exlkit.util.keywords import SWITCH, TEXT, keyword_fields, keyword_names

# The keys that a config may hold beside the keywords of `load` and of a request.
_COMMAND_KEYS = {"model": TEXT, "system": TEXT, "system_file": TEXT, "raw": SWITCH, "think": SWITCH}
_PATH_KEYS = ("model", "draft_model", "chat_template", "llama_bench", "text", "reference", "keep")


def read_toml(path: Path, known_keys: Collection[str]) -> dict[str, Any]:
    """Read a flat TOML file whose keys may be spelt with - or _. An unknown key raises."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path} is not valid TOML: {error}."
        if "Unescaped" in message or "hex value" in message:
            message += " Put single quotes around a Windows path or a regular expression."
        raise ExlkitError(message) from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    with error_context(path):
        if len(values) < len(table):
            raise ExlkitError("One key is given twice, with - and with _. Remove one.")
        for key, value in values.items():
            if key in known_keys:
                continue
            if isinstance(value, dict):
                raise ExlkitError(f"Keys go at the top level. Remove the line [{key}].")
            raise ExlkitError(f"There is no option named {key}. {did_you_mean(key, known_keys)}")
    return values


def read_config(path: Path) -> dict[str, Any]:
    """Read and check a config of loading and generating options."""
    values = read_toml(path, [*_COMMAND_KEYS, *keyword_names(Settings), *keyword_names(Options)])
    with error_context(path):
        for key, value_type in _COMMAND_KEYS.items():
            if key in values:
                value_type.check(key, values[key])
        _read_named_files(values, path.parent)
        for cls in (Settings, Options):
            cls(**{name: values[name] for name in keyword_names(cls) if name in values})
    return with_paths_beside(path, values)


def _read_named_files(values: dict[str, Any], folder: Path) -> None:
    """Replace each of a config's values that names a file with the text of that file."""
    for field in keyword_fields(Options):
        value_type = field.metadata["value_type"]
        value = values.get(field.name)
        if isinstance(value, str) and file_values.may_name_file(value_type):
            with error_context(field.name):
                values[field.name] = file_values.text_or_file(value_type, value, folder)
    if "system" in values:
        if "system_file" in values:
            raise ExlkitError("system and system_file each give the system message. Remove one.")
        file_values.warn_if_system_names_file(values["system"], "system_file", folder)
    elif "system_file" in values:
        values["system"] = file_values.read_system_file(values.pop("system_file"), folder)


def with_paths_beside(config: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Point each relative path at the file of that name beside the config, if there is one.

    Any other value, such as a hub name, is left as it is.
    """
    resolved = dict(values)
    for key in values.keys() & _PATH_KEYS:
        resolved[key] = _beside(config, values[key])
    if "lora" in values:
        resolved["lora"] = _beside(config, Settings(lora=values["lora"]).lora)
    return resolved


def _beside(config: Path, location: Any) -> Any:
    """Resolve one location, or each in a list or a table."""
    if isinstance(location, dict):
        return {name: _beside(config, item) for name, item in location.items()}
    if isinstance(location, list):
        return [_beside(config, item) for item in location]
    path = config.parent / os.path.expanduser(location)  # noqa: PTH111
    return str(path) if os.path.lexists(path) else location
