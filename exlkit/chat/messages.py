"""Checks chat messages, and takes the images out of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from exlkit.chat.template import Message
from exlkit.util.errors import ExlkitError, short_repr

Content = str | list[dict[str, Any]]


def checked_message(index: int, message: object) -> dict[str, Any]:
    """The content becomes one string, or if it has images a list of text and image parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ExlkitError(
            f"Message {index} is {short_repr(message)}, "
            'and should be like {"role": "user", "content": "Hello"}.'
        )
    if message.get("images") or message.get("image"):
        raise ExlkitError(f"Message {index} has images beside its content. Make them parts of it.")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    parts = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    return {**message, "content": joined(*(_checked_part(index, part) for part in parts))}


def joined(*contents: Content) -> Content:
    parts: list[dict[str, Any]] = []
    for part in (part for content in contents for part in as_parts(content)):
        if parts and parts[-1]["type"] == part["type"] == "text":
            part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    has_images = any(part["type"] == "image" for part in parts)
    return parts if has_images else "".join(part["text"] for part in parts)


def as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def images_of(messages: Sequence[Message]) -> list[Any]:
    """Of checked messages, in order."""
    parts = (part for message in messages for part in as_parts(message["content"]))
    return [part["image"] for part in parts if part["type"] == "image"]


def without_images(message: Message) -> Message:
    """A template sees only that an image is there."""
    if isinstance(message["content"], str):
        return message
    parts = [{"type": "image"} if part["type"] == "image" else part for part in message["content"]]
    return {**message, "content": parts}


def _checked_part(index: int, part: object) -> Content:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "image_url", **rest}:
            for key in ("image", "image_url", "url", "path"):
                source = rest.get(key)
                source = source.get("url") if isinstance(source, Mapping) else source
                if source is not None:
                    return [{"type": "image", "image": source}]
            raise ExlkitError(
                f"Message {index} has an image part with no image: {short_repr(part)}."
            )
    found = part.get("text", part) if isinstance(part, Mapping) else part
    raise ExlkitError(
        f"The content of message {index} holds {short_repr(found)}, and should be a string, or "
        "parts "
        'like {"type": "text", "text": ...} and {"type": "image", "image": ...}.'
    )
