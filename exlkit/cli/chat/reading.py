"""Reads the user's lines: with editing and completion on a terminal, and plainly from a pipe."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    NestedCompleter,
    PathCompleter,
    WordCompleter,
)
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from exlkit.cli.chat.set_command import SETTABLE_NAMES
from exlkit.cli.chat.slash_commands import Command
from exlkit.quantize.starter import cache_folder
from exlkit.util.files import open_text


def read_lines(commands: Mapping[str, Command]) -> Iterator[str]:
    """Yield each message or command until the input ends."""
    if not sys.stdin.isatty():
        for line in open_text(sys.stdin.buffer):
            yield line.removesuffix("\n")
        return
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        [("bold ansicyan", "> ")],
        history=_history(),
        key_bindings=keys,
        completer=CommandCompleter(commands),
        complete_while_typing=False,
        prompt_continuation="  ",
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class CommandCompleter(Completer):
    """Completes a command's name, and then the path or the option that it takes."""

    def __init__(self, commands: Mapping[str, Command]) -> None:
        self._names = WordCompleter(list(commands), sentence=True)
        arguments: dict[str, Completer | None] = {
            name: PathCompleter(expanduser=True)
            for name, command in commands.items()
            if command.argument == "FILE"
        }
        arguments["/set"] = WordCompleter(SETTABLE_NAMES, sentence=True)
        arguments["/edit"] = WordCompleter(["new", "reply"], sentence=True)
        self._arguments = NestedCompleter(arguments)

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        has_argument = " " in document.text_before_cursor
        completer = self._arguments if has_argument else self._names
        return completer.get_completions(document, complete_event)


def _history() -> History:
    with suppress(OSError):  # a read-only home folder costs only the history
        cache_folder().mkdir(parents=True, exist_ok=True)
        path = cache_folder() / "chat-history"
        path.touch(0o600)
        return _TolerantFileHistory(path)
    return InMemoryHistory()


class _TolerantFileHistory(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk must not stop the user from typing /save with a path on another one.
        with suppress(OSError, UnicodeError):
            super().store_string(string)
