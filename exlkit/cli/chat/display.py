"""Shows a reply as it arrives: as Markdown on a terminal, and as plain text in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from exlkit.cli.terminal import harmless, write_reply

# With HTML on, text such as vector<int> or <think> would vanish.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_REDRAW_SECONDS = 0.05


@contextmanager
def reply_display() -> Iterator[Callable[[str], None]]:
    """Gives a function that takes each piece of text."""
    if not sys.stdout.isatty():
        try:
            yield write_reply
        finally:
            print(flush=True)
        return
    console = Console()
    with _no_echo(), Live(console=console, auto_refresh=False, transient=True) as live:
        view = _MarkdownView(console, live)
        try:
            yield view.add
        finally:
            view.finish()


@contextmanager
def _no_echo() -> Iterator[None]:
    """An echoed key, ^C included, would move the cursor under the text that is being redrawn."""
    if sys.platform == "win32" or sys.stdin.closed or not sys.stdin.isatty():
        yield
        return
    import termios

    usual = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(
        sys.stdin, termios.TCSANOW, [*usual[:3], usual[3] & ~termios.ECHO, *usual[4:]]
    )
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


class _MarkdownView:
    """Finished blocks are printed once. Only the last is redrawn, so long replies scroll."""

    def __init__(self, console: Console, live: Live) -> None:
        self._console, self._live = console, live
        self._open_text = ""
        self._next_draw = 0.0

    def add(self, text: str) -> None:
        self._open_text += text.replace("\r", "")
        if (began := time.monotonic()) < self._next_draw:
            return
        *whole_lines, last_line = self._open_text.split("\n")
        # A line still being written may yet turn out to belong to the block before it.
        blocks = _PARSER.parse("\n".join(whole_lines))
        if start := max((one.map[0] for one in blocks if one.level == 0 and one.map), default=0):
            self._open_text = "\n".join([*whole_lines[start:], last_line])
            if finished := self._lines("\n".join(whole_lines[:start])):
                self._console.print(_joined([*finished, []]), end="")
        visible = self._lines(self._open_text)[-max(1, self._console.height - 2) :]
        self._live.update(_joined(visible), refresh=True)
        # Drawing holds the GIL, so it gets a tenth of the time at most.
        self._next_draw = began + max(_REDRAW_SECONDS, 10 * (time.monotonic() - began))

    def finish(self) -> None:
        self._live.update("")
        self._live.stop()
        self._console.print(_joined(self._lines(self._open_text)), end="")

    def _lines(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(harmless(text))
        lines = self._console.render_lines(markdown, pad=False)
        while lines and not any(segment.text for segment in lines[0]):
            del lines[0]
        # Once more, because Markdown can spell a control character: %1b in a link.
        return [[Segment(harmless(one.text), one.style) for one in line] for line in lines]


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments(segment for line in lines for segment in (*line, Segment.line()))
