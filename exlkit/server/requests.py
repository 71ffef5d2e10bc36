"""Turns the body of a completion request into prompts and options for `Model.stream`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from exlkit.chat.messages import image_sources, normalize_messages
from exlkit.generation.options import Options
from exlkit.server import tools
from exlkit.server.body import Json
from exlkit.util.errors import RequestError
from exlkit.util.files import JsonObject
from exlkit.util.keywords import keyword_names

MAX_CHOICES = 16
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# The fields that are read here. The others that a route takes are options of `Model.stream`.
_COMMON_FIELDS = (
    "max_completion_tokens",
    "model",
    "n",
    "response_format",
    "stop_token_ids",
    "stream",
    "stream_options",
)
_COMPLETION_FIELDS = ("best_of", "echo", "prompt")
_CHAT_FIELDS = (
    "add_generation_prompt",
    "function_call",
    "functions",
    "logprobs",
    "messages",
    "modalities",
    "reasoning_effort",
    "top_logprobs",
)
ALL_COMPLETION_FIELDS = frozenset([*_COMMON_FIELDS, *_COMPLETION_FIELDS, *keyword_names(Options)])
ALL_CHAT_FIELDS = frozenset([*_COMMON_FIELDS, *_CHAT_FIELDS, *keyword_names(Options)])


@dataclass(slots=True, kw_only=True, eq=False)
class CompletionRequest:
    """What a client asks of either completion route."""

    is_chat: bool
    model: Any
    prompts: list[Any]
    options: Json  # keywords for `Model.stream`, which checks them
    n: int  # choices for each prompt
    stream: bool
    include_usage: bool
    echo: bool = False
    uses_functions: bool = False  # whether a call is sent as the older `function_call`

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n


def parse_completion(body: Json) -> CompletionRequest:
    """Read the body of a request to /v1/completions."""
    fields = JsonObject("The request", body)
    request = _parse_common(fields, _COMPLETION_FIELDS, is_chat=False)
    request.prompts = _read_prompts(fields)
    if fields.get_int("best_of", request.n) not in (1, request.n):
        raise fields.invalid("best_of", "left out, as exlkit returns every choice that it makes")
    request.echo = fields.get_bool("echo", False)
    if fields.get("logprobs") is False:
        request.options["logprobs"] = None
    if request.echo and fields.get("suffix"):
        raise RequestError("echo cannot be combined with suffix, which rearranges the prompt.")
    return request


def parse_chat(body: Json, system: str | None = None) -> CompletionRequest:
    """Read the body of a request to /v1/chat/completions."""
    fields = JsonObject("The request", body)
    request = _parse_common(fields, _CHAT_FIELDS, is_chat=True)
    request.prompts = [tools.with_calls_as_tools(_read_messages(fields, system))]
    if fields.get_list("modalities") not in ([], ["text"]):
        raise fields.invalid("modalities", '["text"], as exlkit generates only text')
    continues = fields.get_bool("continue_final_message", False)
    if not fields.get_bool("add_generation_prompt", True) and not continues:
        raise fields.invalid("add_generation_prompt", "true, unless continue_final_message is")

    if fields.get_bool("logprobs", False):
        request.options["logprobs"] = fields.get_int("top_logprobs", 0, least=0)
    elif fields.get("top_logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true.")
    elif fields.get("logprobs") is False:
        request.options["logprobs"] = None

    if fields.has("reasoning_effort"):
        variables = fields.get_object("chat_template_kwargs").values
        request.options["chat_template_kwargs"] = {**_thinking_variables(fields), **variables}

    match fields.get("tool_choice"):
        case _ if fields.has("functions") or fields.has("function_call"):
            request.uses_functions = True
            request.options |= tools.options_for_functions(fields)
        case {"type": "allowed_tools"}:
            request.options |= tools.options_for_allowed_tools(fields)
    return request


def _thinking_variables(fields: JsonObject) -> Json:
    """Return the template variables for `reasoning_effort`. Most templates know only on and off."""
    effort = fields.get_str("reasoning_effort")
    if effort not in REASONING_EFFORTS:
        raise fields.invalid("reasoning_effort", f"one of {', '.join(REASONING_EFFORTS)}")
    if effort == "none":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort}


def _read_messages(fields: JsonObject, system: str | None) -> list[Json]:
    """Return a request's messages, checked so that none can name a file or a URL.

    `system` is put first, unless the client has sent a system message of its own.
    """
    messages = normalize_messages(fields.get_list("messages"))
    if not messages:
        raise fields.invalid("messages", "a list of at least one message")
    for index, message in enumerate(messages):
        for source in image_sources([message]):
            if not isinstance(source, str) or not source.startswith("data:"):
                raise RequestError(
                    f"Message {index} has an image that is not a data URL. The server reads no "
                    "file and fetches no URL: send data:image/png;base64,..."
                )
    if system and not any(message["role"] in ("system", "developer") for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _parse_common(
    fields: JsonObject, route_fields: Collection[str], is_chat: bool
) -> CompletionRequest:
    not_options = {*_COMMON_FIELDS, *route_fields}
    options = {name: value for name, value in fields.values.items() if name not in not_options}
    if fields.has("max_completion_tokens"):
        options["max_tokens"] = fields.get_int("max_completion_tokens", least=0)
    if stop_ids := fields.get_list("stop_token_ids"):
        stops = fields.get("stop", [])
        options["stop"] = [*stops, *stop_ids] if isinstance(stops, list) else [stops, *stop_ids]
    schema = _read_response_format(fields)
    if schema is not None:
        if "schema" in options:
            raise RequestError("response_format and schema each give a schema. Send only one.")
        options["schema"] = schema
    n = fields.get_int("n", 1)
    if n > MAX_CHOICES:
        raise fields.invalid("n", f"at most {MAX_CHOICES}")
    return CompletionRequest(
        is_chat=is_chat,
        model=fields.get("model"),
        prompts=[],
        options=options,
        n=n,
        stream=fields.get_bool("stream", False),
        include_usage=fields.get_object("stream_options").get_bool("include_usage", False),
    )


def _read_prompts(fields: JsonObject) -> list[Any]:
    prompt = fields.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise fields.invalid("prompt", "a string, a list of token ids, or a list of either")
    is_several = isinstance(prompt, list) and all(isinstance(item, str | list) for item in prompt)
    prompts = list(prompt) if is_several else [prompt]
    # `Model.stream` would take these for a chat, whose images may name files.
    if any(isinstance(item, list) and item and isinstance(item[0], dict) for item in prompts):
        raise fields.invalid("prompt", "text or token ids. Messages go to /v1/chat/completions")
    return prompts


def _read_response_format(fields: JsonObject) -> Any:
    """Return the JSON Schema that the reply must follow, or None if it is free text."""
    response_format = fields.get_object("response_format")
    match response_format.get_str("type", "text"):
        case "text":
            return None
        case "json_object":
            return response_format.get("schema", {"type": "object"})
        case "json_schema":
            schema = response_format.get_object("json_schema").get("schema")
            if schema is None:
                raise RequestError("response_format.json_schema.schema is missing.")
            return schema
    raise fields.invalid("response_format", "of type text, json_object or json_schema")
