"""OpenAI's other ways to ask for tool calls, turned into `tools` and `tool_choice`."""

from typing import Any

from exlkit.server.body import Json
from exlkit.util.errors import RequestError
from exlkit.util.files import JsonObject


def options_for_functions(fields: JsonObject) -> Json:
    """Return the options for `functions` and `function_call`, which came before `tools`."""
    if fields.has("tools") or fields.has("tool_choice"):
        raise RequestError("functions is the older form of tools. Send only one of the two.")
    tools = [{"type": "function", "function": item} for item in fields.get_list("functions")]
    choice = fields.get("function_call", "auto")
    if isinstance(choice, dict):
        choice = {"type": "function", "function": choice}
    elif choice not in ("auto", "none"):
        raise fields.invalid("function_call", '"auto", "none", or like {"name": "a_function"}')
    # The older form of a reply has room for one call.
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}


def with_calls_as_tools(messages: list[Json]) -> list[Json]:
    """Return messages with each `function_call` and its result in the form that templates know."""
    converted = []
    call_id = None
    for index, message in enumerate(messages):
        if message.get("function_call") is not None:
            call_id = f"call_{index}"
            call = {"id": call_id, "type": "function", "function": message["function_call"]}
            message = message | {"function_call": None, "tool_calls": [call]}
        elif message["role"] == "function":
            message = message | {"role": "tool", "tool_call_id": call_id}
        converted.append(message)
    return converted


def options_for_allowed_tools(fields: JsonObject) -> Json:
    """Return the options for a `tool_choice` of type `allowed_tools`, which narrows `tools`."""
    allowed = fields.get_object("tool_choice").get_object("allowed_tools")
    mode = allowed.get_str("mode")
    if mode not in ("auto", "required"):
        raise allowed.invalid("mode", '"auto" or "required"')
    tools_by_name = {_name_of(tool): tool for tool in fields.get_list("tools")}
    names = dict.fromkeys(map(_name_of, allowed.get_list("tools")))
    if None in names or not names.keys() <= tools_by_name.keys():
        raise fields.invalid("tool_choice", "a list of allowed_tools that are all among the tools")
    return {"tools": [tools_by_name[name] for name in names], "tool_choice": mode}


def _name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
