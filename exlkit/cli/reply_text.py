"""Writes a reply as unstyled text: whole, or with its reasoning set apart."""

import sys
from collections.abc import Mapping
from typing import Any

from exlkit.chat.calls import ToolCall
from exlkit.cli.terminal import dimmed, harmless, write_reply
from exlkit.generation.options import CONSTRAINTS
from exlkit.generation.results import Chunk


def describe_call(name: str, arguments: object) -> str:
    return f"tool call: {name}({arguments})"


class TextView:
    """Writes one reply's chunks.

    A terminal gets the reasoning dimmed, and `plain` or a pipe gets all that the model wrote. But
    a program that asked for a schema must be able to parse stdout, so the reasoning then goes to
    stderr, as it does when `separate_reasoning` is asked for by name.
    """

    def __init__(self, options: Mapping[str, Any], plain: bool) -> None:
        self._is_styled = sys.stdout.isatty() and not plain
        is_constrained = any(name in options for name in CONSTRAINTS)
        self._is_split = self._is_styled or options.get("separate_reasoning", is_constrained)
        self._is_reasoning = False
        self.last_character = ""  # of what stdout has got

    def add(self, chunk: Chunk) -> None:
        if not self._is_split:
            self._write(chunk.text)
            return
        if chunk.reasoning:
            self._write_reasoning(chunk.reasoning)
            self._is_reasoning = True
        if self._is_reasoning and (chunk.content or chunk.tool_calls):
            self._write_reasoning("\n\n")
            self._is_reasoning = False
        self._write(chunk.content)
        for call in chunk.tool_calls:
            self._write_call(call)

    def _write(self, text: str) -> None:
        if text:
            write_reply(text)
            self.last_character = text[-1]

    def _write_call(self, call: ToolCall) -> None:
        if self.last_character not in ("", "\n"):
            self._write("\n")
        self._write(describe_call(call.name, call.arguments) + "\n")

    def _write_reasoning(self, text: str) -> None:
        file = sys.stdout if self._is_styled else sys.stderr
        if file.isatty():
            text = dimmed(harmless(text))
        print(text, end="", file=file, flush=True)
