"""Finds a model's chat templates among its files."""

import os
from pathlib import Path
from typing import NamedTuple

from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject, read_text


class FoundTemplate(NamedTuple):
    origin: str  # the file or setting that it came from, for messages
    text: str


def read_override(override: str | Path) -> FoundTemplate:
    """Return the template of the `chat_template` setting, which is Jinja text or a path.

    A `.json` file may hold the template in its `chat_template` key, as a tokenizer's config does.
    """
    if isinstance(override, str) and ("{{" in override or "{%" in override):
        return FoundTemplate("chat_template", override)
    path = Path(override)
    text = read_text(path)
    if path.suffix.lower() == ".json" and not text.lstrip().startswith(("{{", "{%", "{#")):
        found = _template_in(JsonObject.read(path), "default")
        if found is None:
            raise ExlkitError(f"{path} has no default chat_template. Give a Jinja file.")
        text = found.text
    return FoundTemplate(os.fspath(override), text)


def find_template(
    folder: Path, tokenizer_config: JsonObject, name: str = "default"
) -> FoundTemplate | None:
    """Return the model's template of this name, from the first place that has one."""
    file_names = [f"additional_chat_templates/{name}.jinja"]
    if name == "default":
        file_names.insert(0, "chat_template.jinja")
    for file_name in file_names:
        if (folder / file_name).exists():
            return FoundTemplate(file_name, read_text(folder / file_name))
    if found := _template_in(tokenizer_config, name):
        return found
    for file_name in ("chat_template.json", "processor_config.json"):
        if found := _template_in(JsonObject.read_if_present(folder / file_name), name):
            return found
    return None


def _template_in(file: JsonObject, name: str) -> FoundTemplate | None:
    """A file's `chat_template` is one template, a table of them, or a list of named ones."""
    entry = file.get("chat_template")
    if isinstance(entry, dict):
        templates = entry
    elif isinstance(entry, list) and all(isinstance(named, dict) for named in entry):
        templates = {str(named.get("name")): named.get("template") for named in entry}
    else:
        templates = {"default": entry}
    text = templates.get(name)
    return FoundTemplate(file.file_name, text) if isinstance(text, str) and text else None
