"""The tags between which a model thinks before it answers."""

import enum
from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThinkingTags:
    opening: str
    closing: str


THINK = ThinkingTags("<think>", "</think>")  # Qwen, DeepSeek, GLM and most others
KNOWN_TAGS = (
    THINK,
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkingTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    OPTIONAL = enum.auto()  # the reply may start with the opening tag
    OPENED = enum.auto()  # the template has written the opening tag
    RESUMED = enum.auto()  # the reply continues a message that ended while thinking
    OVER = enum.auto()  # all of the reply is its answer


def find_tags(template_source: str, added_tokens: Container[str]) -> ThinkingTags | None:
    """Return the tags that a model's template or else its tokenizer knows, if any."""
    for place in (template_source, added_tokens):
        for tags in KNOWN_TAGS:
            if tags.opening in place or tags.closing in place:
                return tags
    return None
