"""Learns what a chat template can do, by rendering small chats with it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from exlkit.chat.calls import Tools
from exlkit.chat.messages import Json, as_parts
from exlkit.chat.reasoning import KNOWN_TAGS
from exlkit.chat.styles.base import ToolStyle
from exlkit.chat.styles.registry import find_style
from exlkit.chat.template import ChatTemplate
from exlkit.text.table import TokenTable
from exlkit.text.vocabularies import any_of
from exlkit.util.errors import RequestError

_SYSTEM = {"role": "system", "content": "Probe rules"}
_USER = {"role": "user", "content": "Probe question"}
_REPLY = {"role": "assistant", "content": "Probe reply"}
_FUNCTION = {
    "name": "probe_tool",
    "description": "Probe",
    "parameters": {"type": "object", "properties": {}},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {
    "id": "probecall",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"key": "Probe argument"}},
}
_RESULT = {"role": "tool", "content": "Probe result", "tool_call_id": "probecall"}

# DeepSeek's bars are the full-width U+FF5C.
_CONTROL_SPELLING = re.compile(r"<[|\uff5c].+[|\uff5c]>|\[/?[A-Z_]+\]")


class ProbedTemplate:
    """A compiled template and its traits, each of which is found when it is first needed."""

    def __init__(self, source: str, table: TokenTable) -> None:
        self.source = source
        self._table = table
        self._template = ChatTemplate(source, table.named)

    def render(
        self,
        messages: Sequence[Json],
        tools: Tools | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a chat, with each content in the shape that the template needs."""
        if self._needs_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return self._template.render(
            messages, tools, add_generation_prompt, chat_template_kwargs=variables
        )

    @cached_property
    def end_of_turn(self) -> int | None:
        """The added token that closes a reply, or for GLM-4 that opens the user's next turn."""
        added = any_of([spelling for spelling in self._table.added if spelling.strip()])
        for messages in ([_USER, _REPLY], [_USER, _REPLY, _USER]):
            _, reply, after = self._probe(messages).rpartition(_REPLY["content"])
            if reply and (token := added.match(after.lstrip())):
                return self._table.id_of(token[0])
        return None

    @cached_property
    def control_tokens(self) -> list[str]:
        """The tokens that a message must not be able to spell.

        These are the special tokens, and also the added tokens that frame turns, which Cohere's
        tokenizers and many fine-tunes do not mark as special.
        """
        framing = self._probe([_SYSTEM, _USER]) + self._probe([_USER, _REPLY, _USER], prompt=True)
        thinking_tags = {tag for tags in KNOWN_TAGS for tag in (tags.opening, tags.closing)}

        def frames_turns(spelling: str) -> bool:
            if not spelling.strip() or spelling in thinking_tags:
                return False
            if _CONTROL_SPELLING.fullmatch(spelling) and spelling in self.source:
                return True
            return spelling in framing

        added = self._table.added
        return [spelling for spelling in added if added[spelling].special or frames_turns(spelling)]

    @cached_property
    def takes_system(self) -> bool:
        """False where the template refuses a system message, and also where it drops one."""
        if not self._probe([_USER]):  # the probes say nothing of such a template
            return True
        return _SYSTEM["content"] in self._probe([_SYSTEM, _USER])

    @cached_property
    def puts_system_in_last_turn(self) -> bool:
        """True where the system text is lost unless the user speaks last, as in Mistral Nemo's."""
        text = self._probe([_SYSTEM, _USER, _REPLY])
        return self.takes_system and bool(text) and _SYSTEM["content"] not in text

    @cached_property
    def can_end_with_reply(self) -> bool:
        return _REPLY["content"] in self._probe([_USER, _REPLY])

    @cached_property
    def takes_empty_reply(self) -> bool:
        if not self._probe([_USER, _REPLY, _USER]):
            return True
        return bool(self._probe([_USER, _REPLY | {"content": ""}, _USER]))

    @cached_property
    def lists_tools(self) -> bool:
        return "probe_tool" in self._probe([_USER], _TOOLS, prompt=True)

    @cached_property
    def tool_style(self) -> ToolStyle | None:
        """The style in which the template asks for calls, if it lists tools and exlkit knows it."""
        return find_style(self.source) if self.lists_tools else None

    @cached_property
    def writes_calls(self) -> bool:
        return "Probe argument" in self._probe_call("")

    @cached_property
    def writes_results(self) -> bool:
        text = self._probe_call("") + self._probe([_USER, _REPLY, _RESULT])
        return _RESULT["content"] in text

    def writes_tool_turns_of(self, messages: Sequence[Json]) -> bool:
        """Return whether the template can write whatever calls and results a chat has."""
        has_calls = any("tool_calls" in message for message in messages)
        has_results = any(message["role"] == "tool" for message in messages)
        if has_calls and not self.writes_calls:
            return False
        return not has_results or self.writes_results

    @cached_property
    def takes_text_with_calls(self) -> bool:
        """False where the template refuses a message that has both. Some others drop the text."""
        return bool(self._probe_call("Probe reply"))

    @cached_property
    def _needs_parts(self) -> bool:
        """LLaVA's templates write nothing of a content that is a string."""

        def writes(content: object) -> bool:
            try:
                return "Probe" in self._template.render([{"role": "user", "content": content}])
            except RequestError:
                return False

        return not writes("Probe") and writes(as_parts("Probe"))

    def _probe_call(self, content: str) -> str:
        call = {"role": "assistant", "content": content, "tool_calls": [_CALL]}
        return self._probe([_USER, call, _RESULT], _TOOLS)

    def _probe(
        self, messages: Sequence[Json], tools: Tools | None = None, *, prompt: bool = False
    ) -> str:
        """Return the text of a chat, or "" if the template refuses it."""
        try:
            return self.render(messages, tools, add_generation_prompt=prompt)
        except RequestError:
            return ""
