"""Finds a model's chat template, and encodes messages with it."""

import dataclasses
import logging
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from exlkit.errors import ExlkitError, shown
from exlkit.files import Fields, read_text
from exlkit.text.template import ChatTemplate, Message
from exlkit.text.tokenizer import TokenTable, checked_text
from exlkit.text.vocabularies import Encoder, any_of

_log = logging.getLogger(__name__)

_HOW_TO_OVERRIDE = (
    "Give one with chat_template (--chat-template FILE), or use a raw prompt (--raw)."
)
_REPLY = "Probe reply"
_TWO_TURNS = [{"role": "user", "content": "Probe"}, {"role": "assistant", "content": _REPLY}]
# Above every real id: marks a control token that the template wrote.
_FROM_TEMPLATE = 1 << 32


class Chat:
    """A broken template does not stop a model from loading: `problem` is raised on first use."""

    def __init__(self, folder: Path, table: TokenTable, override: str | Path | None) -> None:
        self._table = table
        self._template: ChatTemplate | None = None
        self.problem: str | None = None
        self.source: str | None
        self.text: str | None
        self.source, self.text = _find_template(folder, table.config, override)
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

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Only the template can produce control tokens. Spelt in a message, they stay text."""
        messages = [_checked(index, message) for index, message in enumerate(messages)]
        typed: list[str] = []

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{self._nonce}{len(typed) - 1:09}"

        masked = _map_strings(messages, lambda text: self._control_pattern.sub(hide, text))
        text = checked_text(self._render(masked))
        if not typed:
            return self._table.encode(text)
        text = self._control_pattern.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(rf"{self._nonce}(\d{{9}})", lambda match: typed[int(match[1])], text)
        return [token for found in self._encode_aliased(text) for token in self._unalias(found)]

    def _render(self, messages: list[Message]) -> str:
        if self._template is None:
            raise ExlkitError(
                self.problem or f"This model has no chat template. {_HOW_TO_OVERRIDE}"
            )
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
            messages = [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
        return self._template.render(messages)

    def _probe(self, messages: Sequence[Message]) -> str:
        if self._template is None:
            return ""
        try:
            return self._template.render(messages, add_generation_prompt=False)
        except ExlkitError:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        """False where the template refuses a system message, and also where it drops one."""
        system, user = {"role": "system", "content": "Probe rules"}, _TWO_TURNS[0]
        return not self._probe([user]) or system["content"] in self._probe([system, user])

    @cached_property
    def _controls(self) -> dict[str, int]:
        """Special tokens, and those that frame turns: fine-tunes often forget to mark them."""
        framing = self._probe([*_TWO_TURNS, _TWO_TURNS[0]])
        return {
            spelling: token.id
            for spelling, token in self._table.added.items()
            if token.special or (spelling.strip() and spelling in framing)
        }

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of(list(self._controls))

    @cached_property
    def _nonce(self) -> str:
        """Digits alone, which pass through a template's filters unchanged."""
        return str(10**30 + secrets.randbelow(10**30))

    def _alias(self, spelling: str) -> str:
        return f"<{self._nonce}:{self._controls[spelling]}>"

    @cached_property
    def _encode_aliased(self) -> Encoder:
        """An encoder that knows control tokens only by names that no message can hold.

        Encoding the stretches between control tokens apart would be simpler, but a tokenizer treats
        the start of a text and the spaces around an added token specially.
        """
        return self._table.vocabulary.encoder(
            [
                dataclasses.replace(
                    one, id=one.id + _FROM_TEMPLATE, content=self._alias(name), normalized=False
                )
                if name in self._controls
                else one
                for name, one in self._table.added.items()
            ]
        )

    def _unalias(self, token: int) -> list[int]:
        if token >= _FROM_TEMPLATE:
            return [token - _FROM_TEMPLATE]
        spelling = self._table.spelling(token)
        if spelling not in self._controls or spelling == self._table.named.get("unk_token"):
            return [token]
        # The vocabulary proper can hold a control token too, and reach it from plain text.
        data = self._table.token_bytes(token)
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes] or [token]

    @cached_property
    def _single_bytes(self) -> dict[int, int]:
        pieces = ((token, self._table.token_bytes(token)) for token in sorted(self._table.ids()))
        return {data[0]: token for token, data in pieces if len(data) == 1}


def _find_template(
    folder: Path, config: Fields, override: str | Path | None
) -> tuple[str, str] | tuple[None, None]:
    """The template's source and its text."""
    if override is not None:
        if isinstance(override, str) and ("{{" in override or "{%" in override):
            return "chat_template", override
        return os.fspath(override), read_text(Path(override))
    for name in ("chat_template.jinja", "additional_chat_templates/default.jinja"):
        if (folder / name).exists():
            return name, read_text(folder / name)
    for name in (config.file_name, "chat_template.json", "processor_config.json"):
        file = config if name == config.file_name else Fields.read_if_present(folder / name)
        entry = file.get("chat_template")
        if isinstance(entry, list) and all(isinstance(one, dict) for one in entry):
            entry = {str(one.get("name")): one.get("template") for one in entry}
        if isinstance(entry, dict):
            entry = entry.get("default")
        if isinstance(entry, str) and entry:
            return file.file_name, entry
    return None, None


def _checked(index: int, message: object) -> Message:
    """The message, with its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ExlkitError(
            f"Message {index} is {shown(message)}, "
            'and should be like {"role": "user", "content": "Hello"}.'
        )
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ExlkitError(
            f"The content of message {index} is {shown(content)}, "
            'and should be a string or a list of {"type": "text", "text": ...} parts.'
        )
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
