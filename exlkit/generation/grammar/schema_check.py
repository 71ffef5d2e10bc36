"""Catches a `schema` that is not a JSON Schema at all.

JSON Schema ignores the keys that it does not know, so any table is a schema that allows all JSON.
"""

from collections.abc import Mapping
from typing import Any

from exlkit.util.errors import RequestError, error_context, short_repr

# The keywords that can rule a value out, from draft 4 to 2020-12.
_ASSERTIONS = {
    *("type", "enum", "const", "format", "$ref", "$dynamicRef", "$recursiveRef"),
    *("allOf", "anyOf", "oneOf", "not", "if"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("minItems", "maxItems", "uniqueItems"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("required", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    "definitions",
}


def check_is_schema(schema: Mapping[str, Any]) -> None:
    """Raise `RequestError` if a schema rules nothing out, and has keys that it would ignore."""
    if not _ASSERTIONS.isdisjoint(schema):
        return
    ignored = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if not ignored:
        return
    wrapper_key = next((key for key in ("schema", "parameters") if key in schema), None)
    advice = (
        f'Pass only what is under "{wrapper_key}".'
        if wrapper_key
        else 'Write it like {"type": "object", "properties": {"age": {"type": "integer"}}}.'
    )
    raise RequestError(
        f"This schema would allow any JSON, since its keys {short_repr(ignored)} are not those of "
        f"JSON Schema. {advice}"
    )


def check_has_parameters(name: str, function: Mapping[str, Any]) -> None:
    """Raise `RequestError` if a forced call would ignore the schema that its tool means to give."""
    with error_context(f"The tool {short_repr(name)}"):
        for key in ("input_schema", "inputSchema"):
            if key in function and "parameters" not in function:
                raise RequestError(f'Its schema is under "{key}". Rename that to "parameters".')
        check_is_schema(function.get("parameters") or {})
