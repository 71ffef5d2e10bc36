"""The style of Qwen3-Coder: `<function=name><parameter=key>value</parameter>...</function>`.

Values are not quoted, so only the tool's schema tells the number 101 from the string "101".
"""

import re
from typing import Any

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter, literal
from exlkit.chat.messages import Json
from exlkit.chat.reader import MismatchError, Reading, ReplyReader, parse_json
from exlkit.chat.styles.base import (
    ParsedCall,
    ToolStyle,
    call_from_json,
    json_call_grammar,
    repeated,
)
from exlkit.chat.styles.hermes import CALL_CLOSE, CALL_OPEN

_FUNCTION_OPEN = "<function="
_FUNCTION_CLOSE = "</function>"
_PARAMETER_OPEN = "<parameter="
_PARAMETER_CLOSE = "</parameter>"

_NAME = re.compile(r"[^<>\n]*")
_NEWLINE = r'"\n"?'
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as the template writes them
_MAX_ALTERNATIVES = 64

# The keywords that a grammar of tags enforces, or that say nothing of what is valid.
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema"}
_OBJECT_KEYWORDS = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = _ANNOTATIONS | {"type", "enum"}


class QwenCoderStyle(ToolStyle):
    openers = (CALL_OPEN, _FUNCTION_OPEN)  # these models often leave out the outer tags
    tags = (CALL_OPEN, CALL_CLOSE)

    def recognizes(self, template_source: str) -> bool:
        return _FUNCTION_OPEN in template_source and _PARAMETER_OPEN in template_source

    def read_calls(self, reader: ReplyReader, functions: Functions) -> Reading[list[ParsedCall]]:
        is_wrapped = yield from reader.accept(CALL_OPEN)
        yield from reader.take_space()
        if is_wrapped and (yield from reader.peek()) == "{":
            call = call_from_json((yield from reader.take_json()), functions)
        else:
            call = yield from _read_function(reader, functions)
        end = reader.position
        yield from reader.take_space()
        if is_wrapped:
            yield from reader.expect_or_end(CALL_CLOSE)
        elif not (yield from reader.accept(CALL_CLOSE)):
            reader.position = end
        return [call]

    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        # A call whose schema cannot be enforced on unquoted values is written in JSON instead.
        bodies = [
            _function_grammar(lark, name, function)
            if _suits_tags(function.get("parameters") or {})
            else json_call_grammar(lark, {name: function})
            for name, function in functions.items()
        ]
        body = lark.rule(" | ".join(bodies))
        call = lark.rule(
            f"{lark.tag(CALL_OPEN)} {_NEWLINE} {body} {_NEWLINE} {lark.tag(CALL_CLOSE)}"
        )
        return repeated(call, _NEWLINE, several)


def _read_function(reader: ReplyReader, functions: Functions) -> Reading[ParsedCall]:
    yield from reader.expect(_FUNCTION_OPEN)
    name = yield from reader.take_run(_NAME)
    if name not in functions:
        raise MismatchError
    yield from reader.expect(">")
    schema = functions[name].get("parameters") or {}
    arguments = {}
    yield from reader.take_space()
    while (yield from reader.accept(_PARAMETER_OPEN)):
        key = yield from reader.take_run(_NAME)
        yield from reader.expect(">")
        text = yield from reader.take_through(_PARAMETER_CLOSE)
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, _alternatives(_follow(schema, ["properties", key]), schema))
        yield from reader.take_space()
    yield from reader.expect(_FUNCTION_CLOSE)
    return ParsedCall(name, arguments)


def _typed(text: str, alternatives: list[Json]) -> Any:
    """Return a value as text wherever its schema allows that text, and otherwise parse it."""
    try:
        value = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else parse_json(text)
    except MismatchError:
        return text
    types = set()
    for schema in alternatives:
        if text in _listed_values(schema):
            return text
        types |= _declared_types(schema)
    if "string" not in types or (value is None and "null" in types):
        return value
    return text


def _alternatives(schema: object, root: Json) -> list[Json]:
    """Return a schema and those that it refers to or combines."""
    found: list[Json] = []
    pending = [schema]
    while pending and len(found) < _MAX_ALTERNATIVES:  # references may form a cycle
        current = pending.pop()
        if not isinstance(current, dict):
            continue
        found.append(current)
        if isinstance(current.get("$ref"), str):
            pending.append(_follow(root, current["$ref"].split("/")[1:]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(current.get(keyword), list):
                pending += current[keyword][:_MAX_ALTERNATIVES]
    return found


def _follow(value: object, path: list[str]) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _declared_types(schema: Json) -> set[str]:
    declared = schema.get("type", [])
    return set(map(str, declared if isinstance(declared, list) else [declared]))


def _listed_values(schema: Json) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _suits_tags(schema: Json) -> bool:
    """Return whether a grammar of tags can enforce all of a function's schema."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    return (
        schema.keys() <= _OBJECT_KEYWORDS
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(key) in properties for key in required)
        and all(_NAME.fullmatch(key) and _suits_a_tag(value) for key, value in properties.items())
    )


def _suits_a_tag(schema: object) -> bool:
    """Return whether a value is any string, one of some strings, or never a string."""
    if not isinstance(schema, dict):
        return False
    types = _declared_types(schema)
    if types == {"string"}:
        is_listed_text = all(isinstance(value, str) for value in _listed_values(schema))
        return schema.keys() <= _STRING_KEYWORDS and is_listed_text
    return bool(types) and "string" not in types and "'$ref'" not in repr(schema)


def _function_grammar(lark: LarkWriter, name: str, function: Json) -> str:
    schema = function.get("parameters") or {}
    required = set(map(str, schema.get("required", [])))
    steps = [literal(f"{_FUNCTION_OPEN}{name}>"), _NEWLINE]
    for key, value_schema in schema.get("properties", {}).items():
        value = _value_grammar(lark, value_schema, is_strict=function.get("strict") is True)
        parameter = lark.rule(f"{literal(f'{_PARAMETER_OPEN}{key}>')} {value} {_NEWLINE}")
        steps.append(parameter if key in required else f"{parameter}?")
    return " ".join([*steps, literal(_FUNCTION_CLOSE)])


def _value_grammar(lark: LarkWriter, schema: Json, is_strict: bool) -> str:
    """Return an expression for a parameter's value and its closing tag."""
    if _declared_types(schema) != {"string"}:
        value = lark.json_value(schema, is_strict=is_strict)
    elif listed := _listed_values(schema):
        value = lark.rule(" | ".join(map(literal, listed)))
    else:
        return lark.text_through(_PARAMETER_CLOSE)
    return f"{_NEWLINE} {value} {_NEWLINE} {literal(_PARAMETER_CLOSE)}"
