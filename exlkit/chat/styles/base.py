"""What every tool-call style provides."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter, literal
from exlkit.chat.messages import Json
from exlkit.chat.reader import SPACE, MismatchError, Reading, ReplyReader, parse_json


class ParsedCall(NamedTuple):
    name: str
    arguments: Json


class ToolStyle(ABC):
    """Recognises the templates of one style, reads its calls, and writes their grammar."""

    # What a call starts with. With none, a call can only open the answer or follow another call.
    openers: ClassVar[tuple[str, ...]] = ()
    # Every tag that `read_calls` must see, even where the tokenizer has it as a special token.
    tags: ClassVar[tuple[str, ...]] = ()
    # The characters that may stand between two calls.
    separators: ClassVar[str] = SPACE

    @abstractmethod
    def recognizes(self, template_source: str) -> bool:
        """Return whether a template that lists tools asks for calls in this style."""

    @abstractmethod
    def read_calls(self, reader: ReplyReader, functions: Functions) -> Reading[list[ParsedCall]]:
        """Read the call, or the list of calls, that starts here. Raise MismatchError otherwise."""

    @abstractmethod
    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        """Return an expression for one call of these functions, or one or more if `several`."""

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def adapt_history(self, messages: list[Json]) -> list[Json]:
        """Return a chat's calls and results in a form that this style's templates accept."""
        return messages


def call_from_json(value: object, functions: Functions) -> ParsedCall:
    """Return the call that `{"name": ..., "arguments": ...}` stands for, or raise MismatchError."""
    if not isinstance(value, dict):
        raise MismatchError
    name = value.get("name")
    arguments = value.get("arguments", value.get("parameters"))
    if arguments in (None, ""):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(name, str) or name not in functions or not isinstance(arguments, dict):
        raise MismatchError
    return ParsedCall(name, arguments)


def arguments_grammar(lark: LarkWriter, function: Json) -> str:
    """Return an expression for a function's arguments, as a JSON object."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if "properties" in schema:  # or a small model invents arguments without end
        schema.setdefault("additionalProperties", False)
    return lark.json_value(schema, is_strict=function.get("strict") is True)


def json_call_grammar(lark: LarkWriter, functions: Functions, key: str = "arguments") -> str:
    """Return an expression for `{"name": ..., KEY: {...}}`, for any of the functions."""
    # llguidance's lexer takes the longest match and never goes back. So these literals are cut as
    # JSON is, or a reply that starts with `{"` could no longer become an answer in a schema.
    alternatives = []
    for name, function in functions.items():
        pieces = ["{", '"name"', ": ", literal(name), ", ", literal(key), ": "]
        opening = " ".join(map(literal, pieces))
        alternatives.append(f'{opening} {arguments_grammar(lark, function)} "}}"')
    return lark.rule(" | ".join(alternatives))


def repeated(call: str, separator: str, several: bool) -> str:
    """Return an expression for one call, or for one or more with a separator between them."""
    return f"{call} ({separator} {call})*" if several else call
