"""The tools that a request offers, and the calls that a model makes of them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from exlkit.chat.messages import Json
from exlkit.util.errors import RequestError, short_repr

_log = logging.getLogger(__name__)

Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any]

# Each tool's name, with its description and the JSON Schema of its `parameters`.
Functions = Mapping[str, Json]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A model's call of one tool.

    `arguments` is the text of a JSON object. The message that holds the tool's result gives `id`
    as its `tool_call_id`.
    """

    id: str
    name: str
    arguments: str

    def as_dict(self) -> dict[str, Any]:
        """Return the call as an entry of `tool_calls` in an OpenAI message."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def functions_of(tools: Tools, *, skips_others: bool = False) -> Functions:
    """Return the functions among tools in OpenAI's form, or bare as transformers also takes them.

    Any other kind of tool raises RequestError, or with `skips_others` is left out with a warning.
    """
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool)
        is_function = (
            tool.get("type", "function") == "function"
            and isinstance(function, Mapping)
            and isinstance(function.get("name"), str)
            and function["name"] != ""
            and isinstance(function.get("parameters") or {}, Mapping)
        )
        if is_function:
            if functions.get(function["name"], function) != function:
                _log.warning("tools[%d] replaces an earlier tool of the same name.", index)
            functions[function["name"]] = dict(function)
        elif skips_others:
            _log.warning("tools[%d] is no named function, so calls of it stay in the text.", index)
        else:
            raise bad_tool_error(tool, index)
    return functions


def bad_tool_error(tool: object, index: int) -> RequestError:
    return RequestError(
        f"tools[{index}] is {short_repr(tool)}, and should be like "
        '{"type": "function", "function": {"name": ..., "parameters": {...}}}.'
    )


def forced_functions(functions: Functions, tool_choice: ToolChoice | None) -> Functions:
    """Return the functions of which the reply must call one, or none if the model may choose."""
    match tool_choice:
        case None | "auto" | "none":
            return {}
        case "required" if functions:
            return functions
        case str(name) | {"type": "function", "function": {"name": str(name)}} if name in functions:
            return {name: functions[name]}
    raise RequestError(
        f'tool_choice is {short_repr(tool_choice)}, and should be "auto", "none", or with tools '
        '"required" or one of them.'
    )
