"""Keeps the control tokens that a message spells from becoming real ones."""

import re
from collections.abc import Mapping
from typing import Any

from exlkit.text.literal import LiteralEncoder
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import checked_text

_INDEX_DIGITS = 9


class ControlMask:
    """Serves one prompt: `hide` whatever the template is given, and then `encode` what it wrote.

    Each spelling of a control token goes through the template as a number. So any that stand in
    the rendered text are the template's own.
    """

    def __init__(self, table: TokenTable, literal: LiteralEncoder) -> None:
        self._table = table
        self._literal = literal
        self._hidden: dict[str, int] = {}  # each spelling, with the index that stands for it

    def hide(self, value: Any) -> Any:
        """Return a copy of a value, with the control tokens in all of its strings hidden."""
        if isinstance(value, str):
            return self._literal.pattern.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        """Return the ids of rendered text, in which whatever was hidden is ordinary text again."""
        text = checked_text(text)
        if not self._hidden:
            return self._table.encode(text)
        literal = self._literal
        spellings = list(self._hidden)
        text = literal.pattern.sub(lambda match: literal.alias(match[0]), text)
        stand_in = rf"{literal.nonce}(\d{{{_INDEX_DIGITS}}})"
        return literal.encode(re.sub(stand_in, lambda match: spellings[int(match[1])], text))

    def _stand_in(self, match: re.Match[str]) -> str:
        index = self._hidden.setdefault(match[0], len(self._hidden))
        return f"{self._literal.nonce}{index:0{_INDEX_DIGITS}}"
