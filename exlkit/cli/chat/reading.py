"""Reads the user's messages: with line editing on a terminal, and a line each from a pipe."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from exlkit.quantize.starter import cache_folder
from exlkit.util.files import open_text


def read_messages(commands: Iterable[str]) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in open_text(sys.stdin.buffer))
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history: History = InMemoryHistory()
    with suppress(OSError):  # a read-only home costs only the history
        cache_folder().mkdir(parents=True, exist_ok=True)
        (file := cache_folder() / "chat-history").touch(0o600)
        history = FileHistory(file)
    session: PromptSession[str] = PromptSession(
        [("bold ansicyan", "> ")],
        history=history,
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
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
