"""Cuts a tool's schema down to what any grammar can enforce."""

from typing import Any

from exlkit.chat.messages import Json

_MAX_DEPTH = 8


def outline(schema: Any, *, keeps_references: bool, depth: int = _MAX_DEPTH) -> Json:
    """Return a schema with only its types, listed values, properties and items.

    `keeps_references` also keeps alternatives, and references with their definitions. pydantic
    writes enums, nested models and optional fields with those.
    """
    if not isinstance(schema, dict) or depth == 0:
        return {}

    def inner(part: Any) -> Json:
        return outline(part, keeps_references=keeps_references, depth=depth - 1)

    kept = {key: schema[key] for key in ("type", "enum") if key in schema}
    if "items" in schema:
        kept["items"] = inner(schema["items"])
    if isinstance(properties := schema.get("properties"), dict):
        kept["properties"] = {name: inner(part) for name, part in properties.items()}
        kept["additionalProperties"] = schema.get("additionalProperties") is not False
    if isinstance(schema.get("required"), list):
        kept["required"] = schema["required"]
    if not keeps_references:
        return kept

    kept |= {key: schema[key] for key in ("const", "$ref") if key in schema}
    for key in ("$defs", "definitions"):
        if isinstance(definitions := schema.get(key), dict):
            kept[key] = {name: inner(part) for name, part in definitions.items()}
    # Outlines can overlap where the whole alternatives did not, so oneOf becomes anyOf.
    if isinstance(alternatives := schema.get("anyOf") or schema.get("oneOf"), list):
        kept["anyOf"] = [inner(part) for part in alternatives]
    return kept
