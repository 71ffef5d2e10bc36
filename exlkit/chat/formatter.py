"""Finds a model's chat template, and encodes messages with it."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from exlkit.chat.messages import (
    Message,
    as_parts,
    for_template,
    join_content,
    normalize_messages,
)
from exlkit.chat.template import ChatTemplate
from exlkit.text.literal import LiteralEncoder
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import checked_text
from exlkit.text.vocabularies import any_of
from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject, read_text

Tools = Sequence[Mapping[str, Any]] | None

_log = logging.getLogger(__name__)

_HOW_TO_OVERRIDE = (
    "Give one with chat_template (--chat-template FILE), or use a raw prompt (--raw)."
)
_NO_PARAMETERS = {"type": "object", "properties": {}}
_REPLY = "Probe reply"
_TWO_TURNS = [{"role": "user", "content": "Probe"}, {"role": "assistant", "content": _REPLY}]


class ChatFormatter:
    """A broken template does not stop a model from loading: `problem` is raised on first use."""

    def __init__(self, folder: Path, table: TokenTable, override: str | Path | None) -> None:
        self._table = table
        self._template: ChatTemplate | None = None
        self.problem: str | None = None
        self.source: str | None
        self.text: str | None
        self.source, self.text = _find_template(folder, table.config, override)
        self.tool_text = None
        if override is None:
            _, self.tool_text = _find_template(folder, table.config, None, "tool_use")
        if self.text is not None:
            try:
                self._template = ChatTemplate(self.text, table.named)
            except ExlkitError as error:
                if override is not None:
                    raise ExlkitError(f"{self.source}: {error}") from None
                self.problem = f"{self.source}: {error}. {_HOW_TO_OVERRIDE}"

    @cached_property
    def end_of_turn(self) -> int | None:
        """The added token with which the template closes a reply."""
        _, found, after = self._probe(_TWO_TURNS).rpartition(_REPLY)
        candidates = [spelling for spelling in self._table.added if spelling.strip()]
        token = any_of(candidates).match(after.lstrip())
        return self._table.id_of(token[0]) if found and token else None

    def require_template(self) -> ChatTemplate:
        if self._template is None:
            raise ExlkitError(
                self.problem or f"This model has no chat template. {_HOW_TO_OVERRIDE}"
            )
        return self._template

    def encode(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        expand: Callable[[str], str] = str,
    ) -> list[int]:
        """Only the template can produce control tokens. Spelt in a message, they stay text.

        `expand` turns the template's image placeholders into what the model expects.
        """
        messages = [for_template(m, i) for i, m in enumerate(normalize_messages(messages))]
        literal = self._literal
        typed: list[str] = []

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{literal.nonce}{len(typed) - 1:09}"

        try:
            masked = _map_strings([messages, tools], lambda text: literal.pattern.sub(hide, text))
        except RecursionError:
            raise ExlkitError("The messages are nested too deeply, or hold themselves.") from None
        text = checked_text(expand(self._render(*masked)))
        if not typed:
            return self._table.encode(text)
        text = literal.pattern.sub(lambda match: literal.alias(match[0]), text)
        text = re.sub(rf"{literal.nonce}(\d{{9}})", lambda match: typed[int(match[1])], text)
        return literal.encode(text)

    def _render(self, messages: list[Message], tools: Tools) -> str:
        template = self.require_template()
        if messages[0]["role"] == "system" and not self._takes_system:
            if len(messages) < 2 or messages[1]["role"] != "user":
                raise ExlkitError(
                    f"The template in {self.source} has no system role. "
                    "Follow the system message with a user message, which it will be put into."
                )
            _log.warning(
                "The chat template has no system role, so that text opens the user's turn."
            )
            system, user, *rest = messages
            messages = [
                {**user, "content": join_content(system["content"], "\n\n", user["content"])},
                *rest,
            ]
        if tools and not self.lists_tools:
            raise ExlkitError(
                f"The template in {self.source} would leave the tools out. "
                "Describe them in a message, or use a template that lists tools."
            )
        template = self._tool_template or template if tools else template
        return template.render(self._shaped(messages), tools or None)

    def _shaped(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._needs_parts:
            return messages
        return [{**message, "content": as_parts(message["content"])} for message in messages]

    @cached_property
    def _needs_parts(self) -> bool:
        """LLaVA's templates, given a string for content, write nothing of it."""

        def writes(content: object) -> bool:
            try:
                return _REPLY in self.require_template().render(
                    [{"role": "user", "content": content}]
                )
            except ExlkitError:
                return False

        return not writes(_REPLY) and writes(as_parts(_REPLY))

    @cached_property
    def _tool_template(self) -> ChatTemplate | None:
        return None if self.tool_text is None else ChatTemplate(self.tool_text, self._table.named)

    @cached_property
    def lists_tools(self) -> bool:
        described = {"name": "probe_tool", "description": "Probe", "parameters": _NO_PARAMETERS}
        try:
            template = self._tool_template or self._template
            tools = [{"type": "function", "function": described}]
            return template is not None and "probe_tool" in template.render(_TWO_TURNS[:1], tools)
        except ExlkitError:
            return False

    def _probe(self, messages: Sequence[Message]) -> str:
        if self._template is None:
            return ""
        try:
            return self._template.render(self._shaped(messages), add_generation_prompt=False)
        except ExlkitError:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        """False where the template refuses a system message, and also where it drops one."""
        system, user = {"role": "system", "content": "Probe rules"}, _TWO_TURNS[0]
        return not self._probe([user]) or system["content"] in self._probe([system, user])

    @cached_property
    def _literal(self) -> LiteralEncoder:
        """Of special tokens, and those that frame turns: fine-tunes often forget to mark them."""
        framing = self._probe([*_TWO_TURNS, _TWO_TURNS[0]])
        controls = [
            spelling
            for spelling, token in self._table.added.items()
            if token.special or (spelling.strip() and spelling in framing)
        ]
        return LiteralEncoder(self._table, controls)


def _find_template(
    folder: Path, config: JsonObject, override: str | Path | None, variant: str = "default"
) -> tuple[str, str] | tuple[None, None]:
    """The template's source and its text."""
    if override is not None:
        if isinstance(override, str) and ("{{" in override or "{%" in override):
            return "chat_template", override
        return os.fspath(override), read_text(Path(override))
    is_default = variant == "default"
    for name in ["chat_template.jinja"] * is_default + [
        f"additional_chat_templates/{variant}.jinja"
    ]:
        if (folder / name).exists():
            return name, read_text(folder / name)
    for name in (config.file_name, "chat_template.json", "processor_config.json"):
        file = config if name == config.file_name else JsonObject.read_if_present(folder / name)
        entry = file.get("chat_template")
        if isinstance(entry, list) and all(isinstance(one, dict) for one in entry):
            entry = {str(one.get("name")): one.get("template") for one in entry}
        entry = entry.get(variant) if isinstance(entry, dict) else is_default and entry
        if isinstance(entry, str) and entry:
            return file.file_name, entry
    return None, None


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
