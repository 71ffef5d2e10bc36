"""Prepares JSON Schemas for llguidance, for replies and for forced tool calls alike."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

# At most one space after a comma or a colon, and none elsewhere: a model can spin on whitespace.
_RULES = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": False,
}
# pydantic writes these for Path, bytes and SecretStr, which take any string.
_FREE_FORMATS = ("path", "binary", "password")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"

_KEYS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalProperties")
_KEYS_OF_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def for_llguidance(schema: Mapping[str, Any], *, is_strict: bool) -> dict[str, Any]:
    """Return a copy of a schema that has our rules.

    A strict one has pydantic's formats put in standard terms. In any other, llguidance ignores
    those, and the keywords that it cannot enforce, such as uniqueItems.
    """
    prepared: dict[str, Any] = json.loads(json.dumps(schema))
    if is_strict:
        for part in _subschemas(prepared):
            _translate_format(part)
    # This replaces a schema's own rules, which could have an unsupported keyword ignored.
    prepared["x-guidance"] = _RULES | {"lenient": not is_strict}
    return prepared


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a schema and those within it, but not the values that it lists, such as a const."""
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part.get(key) for key in _KEYS_OF_SCHEMAS]
            for key in _KEYS_OF_NAMED_SCHEMAS:
                if isinstance(part.get(key), dict):
                    pending += part[key].values()


def _translate_format(schema: dict[str, Any]) -> None:
    name = str(schema.get("format"))
    uuid_version = re.fullmatch("uuid([1-8])", name)
    if name in _FREE_FORMATS:
        del schema["format"]
    elif uuid_version and "pattern" not in schema:
        del schema["format"]
        schema["pattern"] = _UUID.replace("VERSION", uuid_version[1])
