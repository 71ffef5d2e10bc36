"""Turns a row, with the command's own options as its defaults, into a request."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exlkit.cli import prompts
from exlkit.cli.batch.rows import Row, request_field
from exlkit.cli.option_values import (
    VALUE_TYPES,
    is_missing,
    is_missing_text,
    read_container,
    read_option,
)
from exlkit.generation.options import CONSTRAINTS
from exlkit.generation.stream import Stream
from exlkit.model import Model
from exlkit.util.errors import RequestError, short_repr

_log = logging.getLogger(__name__)


def start_request(model: Model, row: Row, defaults: Mapping[str, Any], folder: Path) -> Stream:
    """Start generating a row's reply, or raise RequestError if the row is wrong.

    `defaults` holds the values of the flags and configs. Images are looked for in `folder` first.
    """
    if row.error is not None:
        raise RequestError(row.error)
    fields = _set_fields(row)
    options = _options(row, fields, defaults)
    return model.stream(_prompt(model, row, fields, defaults, folder), **options)


def _set_fields(row: Row) -> dict[str, Any]:
    """Return the parts of the request that the row sets, by our own names for them."""
    fields = {}
    for name, value in row.fields.items():
        field_name = request_field(name)
        if field_name is not None and not is_missing(value):
            fields[field_name] = value
    if row.delimiter is not None:
        # The prompt comes last, since "NA" is its text if the row has nothing else to ask.
        for name in ("system", "image", "images", "messages", "prompt"):
            is_only_request = name == "prompt" and "messages" not in fields
            if name in fields and is_missing_text(fields[name]) and not is_only_request:
                del fields[name]
    return fields


def _options(row: Row, fields: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    is_json = row.delimiter is None
    # Spreadsheets put semicolons between cells in the countries that write a decimal comma.
    decimal_comma = row.delimiter == ";"
    row_options = {}
    for name in VALUE_TYPES:
        value = read_option(name, fields.get(name), is_json=is_json, decimal_comma=decimal_comma)
        if value is not None:
            row_options[name] = value
    options = {name: defaults[name] for name in VALUE_TYPES if name in defaults}
    if any(name in row_options for name in CONSTRAINTS):
        for name in CONSTRAINTS:
            options.pop(name, None)
    if "chat_template_kwargs" in row_options:
        default_variables = options.get("chat_template_kwargs", {})
        row_options["chat_template_kwargs"] = (
            default_variables | row_options["chat_template_kwargs"]
        )
    return options | row_options


def _prompt(
    model: Model, row: Row, fields: dict[str, Any], defaults: Mapping[str, Any], folder: Path
) -> Any:
    if ("prompt" in fields) == ("messages" in fields):
        names = [
            name
            for name, value in row.fields.items()
            if not is_missing(value) and request_field(name) in (None, *fields)
        ]
        raise RequestError(f"It should have a prompt or messages, and has {short_repr(names)}.")
    system = fields.get("system", defaults.get("system"))
    images = [_found_in(folder, image) for image in _images(fields)]

    text = fields.get("prompt")
    if isinstance(text, str):
        if not text.strip():
            raise RequestError("Its prompt is empty.")
        return prompts.as_prompt(model, text, {**defaults, "system": system}, images)

    messages = fields.get("prompt", fields.get("messages"))
    if isinstance(messages, str):
        messages = read_container("messages", messages) or messages
    if not isinstance(messages, list):
        raise RequestError(
            f"It holds {short_repr(messages)} where a prompt or a list of messages belongs."
        )
    if images:
        raise RequestError("Its image should be a part of one of its messages.")
    is_chat = bool(messages) and isinstance(messages[0], dict)
    if not is_chat or system is None:
        return messages
    if messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if "system" in fields and system != messages[0].get("content"):
        _log.warning("Line %d has its own system message, so its system field is unused.", row.line)
    return messages


def _images(fields: dict[str, Any]) -> list[Any]:
    images = []
    for name in ("image", "images"):
        value = fields.get(name, "")
        listed = read_container(name, value) if isinstance(value, str) else value
        if isinstance(listed, list):
            images += listed
        elif value != "":
            images.append(value)
    return images


def _found_in(folder: Path, image: Any) -> Any:
    """Return the path of an image inside the folder if it is there, or else the image as it is."""
    if isinstance(image, str) and os.path.lexists(folder / image):
        return folder / image
    return image
