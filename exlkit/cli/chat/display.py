"""Shows a reply in the chat as it arrives: styled on a terminal, and as it is in a pipe."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prompt_toolkit.output import DummyOutput, create_output
from prompt_toolkit.utils import is_dumb_terminal
from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.text import Text

from exlkit.cli.chat.markdown import MarkdownStyler, StyledLine, wrap
from exlkit.cli.reply_text import TextView, describe_call
from exlkit.cli.terminal import harmless
from exlkit.generation.results import Chunk

_REDRAW_SECONDS = 0.05


@contextmanager
def reply_display(
    options: Mapping[str, Any], plain: bool, content_so_far: str = ""
) -> Iterator[Callable[[Chunk], None]]:
    """Give the function that shows each chunk of one reply.

    A reply that is being continued may be inside a code block, so a styled one is shown again from
    its start, `content_so_far`.
    """
    with _keys_left_for_the_prompt():
        if plain or not sys.stdout.isatty():
            try:
                yield TextView(options, plain).add
            finally:
                print(flush=True)
            return
        view = MarkdownView(Console(), content_so_far)
        try:
            yield view.add
        finally:
            view.finish()


@contextmanager
def _keys_left_for_the_prompt() -> Iterator[None]:
    """Have the terminal keep what is typed or pasted during a reply, for the next prompt.

    An echo would move the cursor under the line being redrawn. The terminal's own line editing
    would cut a long line short, and each line of an unmarked paste would be sent as a message.
    """
    if sys.platform == "win32" or sys.stdin.closed or not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    previous_modes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    terminal = DummyOutput() if is_dumb_terminal() else create_output(always_prefer_tty=True)
    terminal.enable_bracketed_paste()
    terminal.flush()
    try:
        yield
    finally:
        terminal.disable_bracketed_paste()
        terminal.flush()
        termios.tcsetattr(sys.stdin, termios.TCSANOW, previous_modes)


class MarkdownView:
    """Prints each finished line once, and redraws only the last, so that long replies scroll."""

    def __init__(self, console: Console, opening_text: str = "") -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._styler = MarkdownStyler()
        self._unprinted_text = opening_text
        self._is_reasoning = False
        self._next_draw = 0.0

    def add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._is_reasoning = True
            self._unprinted_text += chunk.reasoning
        if self._is_reasoning and (chunk.content or chunk.tool_calls):
            self._print([*self._take_all_lines(), StyledLine(Text())])
            self._is_reasoning = False
        self._unprinted_text += chunk.content
        for call in chunk.tool_calls:
            text = Text(harmless(describe_call(call.name, call.arguments)), "yellow")
            self._print([*self._take_all_lines(), StyledLine(text)])
        self._redraw()

    def _redraw(self) -> None:
        began = time.monotonic()
        if began < self._next_draw:
            return
        finished = self._take_whole_lines()
        self._live.update(self._preview())
        self._live.start()
        if finished:
            self._print(finished)
        else:
            self._live.refresh()
        # Drawing holds the GIL, which the engine needs, so it gets a tenth of the time at most.
        self._next_draw = began + max(_REDRAW_SECONDS, 10 * (time.monotonic() - began))

    def finish(self) -> None:
        self._live.update("")
        self._live.stop()
        self._print(self._take_all_lines())

    def _take_all_lines(self) -> list[StyledLine]:
        if self._unprinted_text and not self._unprinted_text.endswith("\n"):
            self._unprinted_text += "\n"
        return [*self._take_whole_lines(), *self._styler.end_table(self._console.width)]

    def _take_whole_lines(self) -> list[StyledLine]:
        *lines, self._unprinted_text = self._unprinted_text.split("\n")
        if self._is_reasoning:
            return [_reasoning_line(line) for line in lines]
        width = self._console.width
        return [styled for line in lines for styled in self._styler.add_line(harmless(line), width)]

    def _preview(self) -> Text:
        """Return as much of the unfinished text as the screen has rows for."""
        width = self._console.width
        rows: list[Text] = []
        if self._is_reasoning:
            lines = [_reasoning_line(self._unprinted_text)]
        else:
            lines = self._styler.preview(harmless(self._unprinted_text))
        for line in lines:
            for row in wrap(line, width):
                rows += row.wrap(self._console, width, overflow="fold")
        visible_rows = max(1, self._console.height - 2)
        return Text("\n").join(rows[-visible_rows:])

    def _print(self, lines: Iterable[StyledLine]) -> None:
        # As segments, because rich would wrap a Text again and turn its tabs into spaces.
        segments: list[Segment] = []
        for line in lines:
            for row in wrap(line, self._console.width):
                segments += Segment.apply_style(
                    row.render(self._console), self._console.get_style(row.style)
                )
                segments.append(Segment.line())
        self._console.print(Segments(segments), crop=False)


def _reasoning_line(line: str) -> StyledLine:
    return StyledLine(Text(harmless(line), "dim"), wrap_indent=0)
