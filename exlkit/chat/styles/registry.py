"""Finds the tool-call style of a template."""

from exlkit.chat.styles.base import ToolStyle
from exlkit.chat.styles.hermes import HermesStyle
from exlkit.chat.styles.llama import LlamaStyle
from exlkit.chat.styles.mistral import MistralArgsStyle, MistralListStyle
from exlkit.chat.styles.qwen_coder import QwenCoderStyle

# A style stands before any other that would recognise its templates too.
_STYLES = (QwenCoderStyle(), MistralArgsStyle(), MistralListStyle(), HermesStyle(), LlamaStyle())


def find_style(template_source: str) -> ToolStyle | None:
    """Return the style in which a template that lists tools asks for calls, if it is known."""
    return next((style for style in _STYLES if style.recognizes(template_source)), None)
