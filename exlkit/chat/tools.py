"""Tool calls: how a model is told of tools, held to calling one, and understood."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.messages import join_content
from exlkit.text.json_rules import JSON_RULES
from exlkit.text.streamer import StopMatcher
from exlkit.util.errors import ExlkitError, short_repr

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = f"""You can call these functions:
{{}}

To call one, reply with:
{OPEN}
{{{{"name": "its name", "arguments": {{{{its arguments}}}}}}}}
{CLOSE}"""

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Style:
    """Hermes and Qwen put each call between tags. Llama 3 replies with the bare JSON."""

    is_tagged: bool
    is_native: bool  # False where the template's own way is unknown, and exlkit writes the text

    @classmethod
    def of(cls, chat: ChatFormatter) -> "Style":
        text = chat.tool_text or chat.text or ""
        if chat.lists_tools and (OPEN in text or "ipython" in text):
            return cls(is_tagged=OPEN in text, is_native=True)
        return cls(is_tagged=True, is_native=False)


def checked_functions(tools: Any) -> list[Json]:
    for index, tool in enumerate(tools if isinstance(tools, list) else [None]):
        match tool:
            case {"type": "function", "function": {"name": str(name), **rest}} if (
                name and isinstance(rest.get("parameters") or {}, dict)
            ):
                continue
        raise ExlkitError(
            f"tools[{index}] is {short_repr(tool)}, and should be like "
            '{"type": "function", "function": {"name": ..., "parameters": {...}}}.'
        )
    return [tool["function"] for tool in tools]


def call_grammar(functions: Sequence[Json], style: Style, several: bool) -> str:
    """Each schema is compiled alone, so that its $ref keeps its meaning."""
    key = "arguments" if style.is_tagged else "parameters"
    before, after = (f"{OPEN}\n", f"\n{CLOSE}") if style.is_tagged else ("", "")
    calls, rules = [], []
    for index, function in enumerate(functions):
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # or a small model invents arguments without end
            schema.setdefault("additionalProperties", False)
        opening = f'{before}{{"name": {json.dumps(function["name"])}, "{key}": '
        calls.append(f"{json.dumps(opening)} arguments{index} {json.dumps('}' + after)}")
        rules.append(f"arguments{index}: %json {json.dumps(schema | {'x-guidance': JSON_RULES})}")
    start = 'start: call ("\\n" call)*' if several and style.is_tagged else "start: call"
    return "\n".join([start, f"call: {' | '.join(calls)}", *rules])


def as_plain_turns(messages: Sequence[Json], functions: Sequence[Json]) -> list[Json]:
    """Writes tools, calls and results into the text, for a template that knows none of them."""
    turns: list[Json] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls") or ():
            text = f"{OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSE}"
            content = join_content(content, "\n" * bool(content), text)
        if role == "tool":
            content = join_content("<tool_response>\n", content, "\n</tool_response>")
        if follows_result and role in ("tool", "user"):  # many templates insist on alternation
            content = join_content(turns.pop()["content"], "\n", content)
        follows_result = role == "tool"
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        turns.append(turn | {"role": "user" if follows_result else role, "content": content})
    if functions:
        own = [turns.pop(0)["content"], "\n\n"] if turns[0]["role"] == "system" else []
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        turns.insert(
            0, {"role": "system", "content": join_content(*own, _INSTRUCTIONS.format(listed))}
        )
    return turns


class CallParser:
    """Parts a reply into text and calls. What looks like a call and is not one stays text."""

    def __init__(self, functions: Sequence[Json], style: Style) -> None:
        self._names = [function["name"] for function in functions]
        self._opening = StopMatcher([OPEN])
        self._is_tagged = style.is_tagged
        self._pending = ""
        self._may_be_call = True  # a bare call can only open the reply, or follow another
        self._follows_call = False

    def push(self, text: str, is_last: bool) -> list[str | Json]:
        self._pending += text
        parts: list[str | Json] = []
        while (part := self._next_part(is_last)) is not None:
            parts.append(part)
        return parts

    def _next_part(self, is_last: bool) -> str | Json | None:
        if self._follows_call:
            self._pending = self._pending.lstrip().lstrip("" if self._is_tagged else "; \n")
        if self._is_tagged:
            start, is_open = self._opening.scan(self._pending)
        else:
            start = len(self._pending) - len(self._pending.lstrip())
            is_open = self._may_be_call and self._pending[start:].startswith("{")
            start = start if is_open else len(self._pending)
        # Space before a call belongs to the call.
        text_end = (
            len(self._pending[:start].rstrip()) if is_open or not is_last else len(self._pending)
        )
        if text_end:
            return self._take_text(text_end)
        if not is_open:
            return None
        body = self._pending[start + len(OPEN) * self._is_tagged :].lstrip()
        try:
            value, end = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            return self._take_text(len(self._pending)) if is_last else None
        rest = body[end:].lstrip() if self._is_tagged else body[end:]
        if self._is_tagged and not rest.startswith(CLOSE):
            if not CLOSE.startswith(rest):
                value = None
            elif not is_last:
                return None
            else:
                rest = ""
        if (call := self._as_call(value)) is None:
            return self._take_text(start + len(OPEN) if self._is_tagged else len(self._pending))
        self._pending, self._follows_call = rest.removeprefix(CLOSE), True
        return call

    def _take_text(self, length: int) -> str:
        text, self._pending = self._pending[:length], self._pending[length:]
        self._may_be_call = self._follows_call = False
        return text

    def _as_call(self, value: Any) -> Json | None:
        if not isinstance(value, dict) or value.get("name") not in self._names:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        function = {"name": value["name"], "arguments": text}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
