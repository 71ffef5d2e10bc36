"""Mistral's two styles, which both start with `[TOOL_CALLS]`. Either class reads both."""

import hashlib
import re
import secrets
import string

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter, literal
from exlkit.chat.messages import Json
from exlkit.chat.reader import MismatchError, Reading, ReplyReader
from exlkit.chat.styles.base import (
    ParsedCall,
    ToolStyle,
    arguments_grammar,
    call_from_json,
    json_call_grammar,
    repeated,
)

_CALLS = "[TOOL_CALLS]"
_CALL_ID = "[CALL_ID]"
_ARGS = "[ARGS]"

_ID_LENGTH = 9
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_PATTERN = f"[A-Za-z0-9]{{{_ID_LENGTH}}}"
_WORD = re.compile(r"[^\s\[{]*")


class MistralListStyle(ToolStyle):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`, as Mistral 7B and Nemo write."""

    openers = (_CALLS,)
    tags = (_CALLS, _CALL_ID, _ARGS)

    def recognizes(self, template_source: str) -> bool:
        return _CALLS in template_source

    def read_calls(self, reader: ReplyReader, functions: Functions) -> Reading[list[ParsedCall]]:
        yield from reader.expect(_CALLS)
        yield from reader.take_space()
        if (yield from reader.peek()) == "[":
            values = yield from reader.take_json()
            if not values:
                raise MismatchError
            return [call_from_json(value, functions) for value in values]
        name = yield from reader.take_run(_WORD)
        if name not in functions:
            raise MismatchError
        if (yield from reader.accept(_CALL_ID)):
            yield from reader.take_run(
                _WORD
            )  # a model repeats its ids, so each call gets a new one
        yield from reader.accept(_ARGS)
        yield from reader.take_space()
        arguments = yield from reader.take_json()
        return [call_from_json({"name": name, "arguments": arguments}, functions)]

    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        calls = repeated(json_call_grammar(lark, functions), '", "', several)
        return f'{lark.tag(_CALLS)} " "? "[" {calls} "]"'

    def new_call_id(self) -> str:
        return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))

    def adapt_history(self, messages: list[Json]) -> list[Json]:
        """Give ids from elsewhere the nine letters and digits that the templates insist on."""
        adapted = []
        for message in messages:
            if "tool_calls" in message:
                calls = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
                adapted.append(message | {"tool_calls": calls})
            elif message["role"] == "tool":
                adapted.append(message | {"tool_call_id": _short_id(message.get("tool_call_id"))})
            else:
                adapted.append(message)
        return adapted


class MistralArgsStyle(MistralListStyle):
    """`[TOOL_CALLS]name[ARGS]{...}` for each call, as Mistral Small 3.2 and later write."""

    def recognizes(self, template_source: str) -> bool:
        return _CALLS in template_source and _ARGS in template_source

    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        markers = lark.rule(f"({lark.tag(_CALL_ID)} /{_ID_PATTERN}/)? {lark.tag(_ARGS)}")
        alternatives = [
            f"{literal(name)} {markers} {arguments_grammar(lark, function)}"
            for name, function in functions.items()
        ]
        call = lark.rule(f"{lark.tag(_CALLS)} ({' | '.join(alternatives)})")
        return repeated(call, "", several)


def _short_id(call_id: object) -> str:
    """Return the same id for the same call in every request, so that the prefix cache holds."""
    text = str(call_id)
    if re.fullmatch(_ID_PATTERN, text):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_ID_LENGTH]
