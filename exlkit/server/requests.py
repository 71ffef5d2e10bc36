"""From the body of a request to prompts and options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from exlkit.chat import tools
from exlkit.chat.messages import image_sources, normalize_message
from exlkit.chat.tools import Json, Style
from exlkit.generation.options import CONSTRAINTS
from exlkit.server.access import MAX_CHOICES
from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import JsonObject

# They say nothing of what to generate. There is one model, whatever name it is asked for by.
_WITHOUT_EFFECT = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_COMMON = ("n", "stream", "stream_options", "response_format", "max_completion_tokens")
_CHAT = ("messages", "logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls")
_COMPLETION = ("prompt", "echo", "best_of")


@dataclass(slots=True, kw_only=True)
class Order:
    """What a request asks for."""

    is_chat: bool
    prompts: list[Any]
    options: Json
    copies: int
    streams: bool
    reports_usage: bool
    echoes: bool = False
    functions: Sequence[Json] = field(default_factory=list)  # whose calls are recognised
    allows_parallel_calls: bool = True


def parse_completion(body: Json) -> Order:
    fields = JsonObject("The request", body)
    order = _parse_common(fields, _COMPLETION, is_chat=False)
    prompt = fields.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise fields.invalid("prompt", "a string, a list of token ids, or a list of either")
    is_several = isinstance(prompt, list) and all(isinstance(one, str | list) for one in prompt)
    order.prompts = prompt if is_several else [prompt]  # type: ignore[assignment]
    if any(isinstance(one, list) and one and isinstance(one[0], dict) for one in order.prompts):
        raise fields.invalid("prompt", "text or token ids. Messages go to /v1/chat/completions")
    if fields.get_int("best_of", order.copies) not in (1, order.copies):
        raise fields.invalid("best_of", "left out, as exlkit returns every choice that it makes")
    order.echoes = fields.get_bool("echo", False)
    if order.echoes and fields.has("logprobs"):
        raise ExlkitError("exlkit gives no logprobs for the prompt. Leave out echo or logprobs.")
    return order


def parse_chat(body: Json, style: Style) -> Order:
    fields = JsonObject("The request", body)
    order = _parse_common(fields, _CHAT, is_chat=True)
    if not fields.get_list("messages"):
        raise fields.invalid("messages", "a list of at least one message")
    messages = [_message(index, one) for index, one in enumerate(fields.get_list("messages"))]
    if fields.get_bool("logprobs", False):
        order.options["logprobs"] = fields.get_int("top_logprobs", 0, least=0)
    elif fields.get("top_logprobs"):
        raise ExlkitError("top_logprobs needs logprobs to be true.")

    functions = tools.checked_functions(fields.get("tools", []))
    choice = fields.get("tool_choice", "auto")
    order.allows_parallel_calls = fields.get_bool("parallel_tool_calls", True)
    order.functions = [] if choice == "none" else functions
    if order.functions and any(name in order.options for name in CONSTRAINTS):
        raise ExlkitError('A constrained reply cannot call tools. Set tool_choice to "none".')
    if choice not in ("auto", "none"):
        several = choice == "required" and order.allows_parallel_calls
        order.options["grammar"] = tools.call_grammar(_chosen(fields, functions), style, several)
    if not style.is_native:
        messages = tools.as_plain_turns(messages, order.functions)
    elif order.functions:
        order.options["tools"] = fields.get("tools")
    order.prompts = [messages]
    return order


def _parse_common(fields: JsonObject, own: Sequence[str], is_chat: bool) -> Order:
    """Every other field is taken as one of exlkit's options, which are checked later."""
    read_here = {*_WITHOUT_EFFECT, *_COMMON, *own}
    options = {k: v for k, v in fields.values.items() if k not in read_here and v is not None}
    if fields.has("max_completion_tokens"):
        options["max_tokens"] = fields.get_int("max_completion_tokens")
    wanted = fields.get_object("response_format")
    if (kind := wanted.get_str("type", "text")) != "text":
        if kind not in ("json_object", "json_schema") or "schema" in options:
            raise fields.invalid("response_format", "of type text, json_object or json_schema")
        holder = wanted.get_object("json_schema") if kind == "json_schema" else wanted
        if kind == "json_schema" and not holder.has("schema"):
            raise ExlkitError("response_format.json_schema.schema is missing.")
        options["schema"] = holder.get("schema", {"type": "object"})
    if (copies := fields.get_int("n", 1)) > MAX_CHOICES:
        raise fields.invalid("n", f"at most {MAX_CHOICES}")
    return Order(
        is_chat=is_chat,
        prompts=[],
        options=options,
        copies=copies,
        streams=fields.get_bool("stream", False),
        reports_usage=fields.get_object("stream_options").get_bool("include_usage", False),
    )


def _chosen(fields: JsonObject, functions: Sequence[Json]) -> Sequence[Json]:
    match fields.get("tool_choice"):
        case "required" if functions:
            return functions
        case {"type": "function", "function": {"name": name}}:
            if named := [function for function in functions if function["name"] == name]:
                return named
    raise fields.invalid("tool_choice", '"auto", "none", or with tools "required" or one of them')


def _message(index: int, given: Any) -> Json:
    """As templates expect it: a call's arguments are an object, where clients send a string."""
    message = {k: v for k, v in normalize_message(given, index).items() if v is not None}
    if not all(
        isinstance(one, str) and one.startswith("data:") for one in image_sources([message])
    ):
        raise ExlkitError(
            f"Message {index} has an image that is not a data URL. The server reads no file and "
            "fetches no URL: send data:image/png;base64,..."
        )
    if message["role"] == "developer":
        message["role"] = "system"
    calls = []
    for call in JsonObject(f"Message {index}", message).get_list("tool_calls"):
        try:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (KeyError, TypeError, ValueError, RecursionError):
            raise ExlkitError(
                f"Message {index} has the tool call {short_repr(call)}, which should have a "
                "function "
                "with a name, and arguments in JSON."
            ) from None
        calls.append(call | {"function": {"name": name, "arguments": arguments}})
    message.pop("tool_calls", None)  # templates ask whether the key is there, not what it holds
    return message | ({"tool_calls": calls} if calls else {})
