"""Words a chat's messages for `/history` and `/load`."""

from typing import Any

from exlkit.chat.messages import as_parts
from exlkit.cli.chat.conversation import Message
from exlkit.cli.reply_text import describe_call


def text_of(message: Message) -> str:
    """Return a message's text, without its images."""
    return "".join(part.get("text", "") for part in as_parts(message["content"]))


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Return a message's tool calls that are in OpenAI's form. A loaded file may hold anything."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    return [
        call for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)
    ]


def describe_message(message: Message, max_characters: int | None = None) -> str:
    """Return a message after its role. Text beyond `max_characters` is left out of the middle."""
    parts = as_parts(message["content"])
    text = "".join(part["text"] if part["type"] == "text" else "[image] " for part in parts)
    lines = [text] if text else []
    for call in calls_of(message):
        lines.append(describe_call(call["function"].get("name"), call["function"].get("arguments")))
    if not lines and message.get("reasoning_content"):
        lines.append("[cut off while thinking]")
    text = "\n".join(lines)
    if max_characters is not None and len(text) > max_characters:
        half = max_characters // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return f"{message['role']}: {text}"


def count_of_messages(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
