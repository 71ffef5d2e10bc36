"""Words a chat's messages for `/history` and `/load`."""

from exlkit.chat.messages import as_parts
from exlkit.cli.chat.conversation import Message


def text_of(message: Message) -> str:
    """Return a message's text, without its images."""
    return "".join(part.get("text", "") for part in as_parts(message["content"]))


def describe_message(message: Message, max_characters: int | None = None) -> str:
    """Return a message after its role. Text beyond `max_characters` is left out of the middle."""
    parts = as_parts(message["content"])
    text = "".join(part["text"] if part["type"] == "text" else "[image] " for part in parts)
    if max_characters is not None and len(text) > max_characters:
        half = max_characters // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return f"{message['role']}: {text}"


def count_of_messages(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
