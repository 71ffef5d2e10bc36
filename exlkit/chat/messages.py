"""Checks chat messages, and brings them into the one form that the rest of exlkit reads."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from exlkit.util.errors import RequestError, short_repr

Message = Mapping[str, Any]
Json = dict[str, Any]

# One string, or if there are images a list of text parts and image parts.
Content = str | list[Json]

# Even an empty message costs time to render, and some tokens.
_LEAST_MESSAGE_CHARACTERS = 16
_MAX_DEPTH = 128


def normalize_messages(messages: Iterable[object]) -> list[Json]:
    """Return checked copies of a chat's messages, as `normalize_message` makes them."""
    return [normalize_message(message, index) for index, message in enumerate(messages)]


def normalize_message(message: object, index: int) -> Json:
    """Return a checked copy of a message, whose content is a `Content`.

    `index` is the message's place in its chat, for errors. Other keys are kept as they are.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(
            f"Message {index} is {short_repr(message)}, "
            'and should be like {"role": "user", "content": "Hello"}.'
        )
    if message.get("images") or message.get("image"):
        raise RequestError(f"Message {index} has images beside its content. Make them parts of it.")
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        parts = content if isinstance(content, list | tuple) else [_text_part(content)]
        content = join_content(*(_read_part(part, index) for part in parts))
    return {**message, "role": role, "content": content}


def for_template(message: Message, index: int) -> Json:
    """Return a normalised message as templates expect it.

    Templates ask whether a key is there, not what it holds, so null fields and empty lists of
    calls are left out. A call's arguments become an object, where clients send JSON text. An image
    part says only that an image is there.
    """
    shaped = {key: value for key, value in message.items() if value is not None}
    if not isinstance(shaped["content"], str):
        shaped["content"] = [
            {"type": "image"} if part["type"] == "image" else part for part in shaped["content"]
        ]
    calls = shaped.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError(
            f"Message {index}: tool_calls is {short_repr(calls)}, and should be a list."
        )
    if calls:
        shaped["tool_calls"] = [_read_call(call, index) for call in calls]
    return shaped


def join_content(*contents: Content) -> Content:
    """Concatenate contents. The result is a string unless there is an image among them."""
    parts = [part for content in contents for part in as_parts(content)]
    merged: list[Json] = []
    for is_text, run in groupby(parts, key=lambda part: part["type"] == "text"):
        if is_text:
            merged.append(_text_part("".join(part["text"] for part in run)))
        else:
            merged += run
    if any(part["type"] == "image" for part in merged):
        return merged
    return merged[0]["text"] if merged else ""


def as_parts(content: Content) -> list[Json]:
    """Return a content as a list of parts, also where it is one string."""
    return [_text_part(content)] if isinstance(content, str) else content


def text_of(content: Content) -> str:
    """Return the text of a content, without its images."""
    return "".join(part.get("text", "") for part in as_parts(content))


def image_sources(messages: Sequence[Message]) -> list[Any]:
    """Return the path, URL, bytes or object of each image in normalised messages, in order."""
    parts = (part for message in messages for part in as_parts(message["content"]))
    return [part["image"] for part in parts if part["type"] == "image"]


def prompt_characters(messages: Sequence[Message], *variables: object) -> int:
    """Return about how much text a template is given, in normalised messages and other variables.

    Every field counts, since a template may write any of them into the prompt.
    """
    total = sum(_characters(variable) for variable in variables if variable)
    for message in messages:
        size = len(text_of(message["content"]))
        if len(message["role"]) > _LEAST_MESSAGE_CHARACTERS:
            size += len(message["role"])
        for key, value in message.items():
            if key not in ("role", "content"):
                size += _characters([key, value])
        total += max(size, _LEAST_MESSAGE_CHARACTERS)
    return total


def check_depth(value: object) -> None:
    """Raise for a value so deep that walking it could overflow the stack, or that holds itself."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        # By identity, so that a value that holds itself twice does not double with each level.
        containers = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        if not containers:
            return
        level = []
        for container in containers.values():
            level += container.values() if isinstance(container, Mapping) else container
    raise _too_deep_error()


def _too_deep_error() -> RequestError:
    return RequestError(
        f"The messages or tools are nested more than {_MAX_DEPTH} levels deep, or hold themselves."
    )


def _characters(value: object) -> int:
    """Return the length of a value as JSON."""
    try:
        return len(json.dumps(value, ensure_ascii=False, skipkeys=True, default=_as_plain))
    except (ValueError, RecursionError):
        raise _too_deep_error() from None


def _as_plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else None


def _text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def _read_part(part: object, index: int) -> Content:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "image_url", **fields}:
            for key in ("image", "image_url", "url", "path"):
                source = fields.get(key)
                if isinstance(source, Mapping):
                    source = source.get("url")
                if source is not None:
                    return [{"type": "image", "image": source}]
            raise RequestError(
                f"Message {index} has an image part with no image: {short_repr(part)}."
            )
    found = part.get("text", part) if isinstance(part, Mapping) else part
    raise RequestError(
        f"The content of message {index} holds {short_repr(found)}, and should be a string, or "
        'parts like {"type": "text", "text": ...} and {"type": "image", "image": ...}.'
    )


def _read_call(call: Any, index: int) -> Json:
    """Return a tool call in OpenAI's shape, with its arguments parsed."""
    try:
        function = call.get("function", call)  # transformers also takes a call with no wrapper
        name = function["name"]
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise RequestError(
            f"Message {index} has the tool call {short_repr(call)}, which should have a "
            "function with a name, and arguments in JSON."
        ) from None
    shaped = {"type": "function", **call, "function": {"name": name, "arguments": arguments}}
    if "arguments" in shaped:
        shaped["arguments"] = arguments
    return shaped
