"""The options of a request that shape a chat's prompt and its reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from exlkit.chat.calls import ToolChoice, Tools


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatOptions:
    """Each field but the last is the option of the same name in `exlkit.Options`."""

    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True
    is_constrained: bool = False  # whether the request has a schema, regex, choices or grammar
