"""Styles Markdown a line at a time, and keeps what the model wrote.

A Markdown renderer joins lines, renumbers lists and swallows whatever looks like markup, which
spoils poems, file names and arithmetic. Here every line stays a line, and the only characters
that go are the two pairs of asterisks around words in bold.
"""

import re
from dataclasses import dataclass

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String
from pygments.util import ClassNotFound
from rich.cells import cell_len
from rich.text import Text

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^\s`]*)[^`]*")
_HEADING = re.compile(r" {0,3}#{1,6}\s")
_RULE = re.compile(r"\s*(?:-{3,}|\*{3,}|_{3,})\s*")
_TABLE_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
# The indentation and the bullets, numbers or quote marks that begin a line.
_LINE_MARKERS = re.compile(r"\s*((?:[-*+]\s+|\d{1,9}[.)]\s+|>\s*)*)")
# Asterisks are emphasis only around whole words, which leaves 2**3**4 and src/**/*.py alone.
_INLINE = re.compile(
    r"""
    (?P<code>(?<!`)(?P<ticks>`{1,3})[^`]+(?P=ticks))
    | (?<![A-Za-z0-9_*/\\)\]]) \*\* (?=[\w`"“(\[]) (?P<bold>(?:[^*`]|`[^`]*`)+) (?<![\s/\\])
      \*\* (?=$|[\s.,:;!?)\]|"']|[^\x00-\x7f])
    | (?P<italic>(?<![\w*]) \* \w (?:[^*`]*[^\s*`])? \* (?![\w*]))
    | (?P<link>https?://[^\s)>\]*]+)
    """,
    re.VERBOSE,
)
_INLINE_STYLES = {"code": "cyan", "italic": "italic", "link": "underline"}
# Middle tones, which can be read on both dark and light backgrounds.
_CODE_STYLES = {
    Comment: "color(244)",
    Keyword: "color(33)",
    String: "color(34)",
    Number: "color(166)",
    Name.Function: "color(133)",
    Name.Class: "color(133)",
    Name.Tag: "color(133)",
    Name.Builtin: "color(37)",
}
# A string or a comment that runs on for longer than this loses its colour.
_MAX_CONTEXT_CHARACTERS = 10_000


@dataclass(frozen=True, slots=True)
class StyledLine:
    text: Text
    # The indentation of the rows that it wraps onto. None for code, which only the terminal wraps,
    # so that copying it gives the line back.
    wrap_indent: int | None = None


class MarkdownStyler:
    """Takes a reply's lines in order. A table's lines are held until it ends, to be aligned."""

    def __init__(self) -> None:
        self._code: _CodeBlock | None = None
        self._table_lines: list[str] = []

    def add_line(self, line: str, width: int) -> list[StyledLine]:
        """Take a whole line, and return the lines that are now final."""
        if self._code is not None:
            if not self._code.is_closed_by(line):
                return [StyledLine(self._code.add_line(line))]
            self._code = None
            return [StyledLine(Text(line, "dim"))]
        if line.lstrip().startswith("|"):
            self._table_lines.append(line)
            return []
        finished = self.end_table(width)
        fence = _FENCE.fullmatch(line)
        if fence is None:
            return [*finished, _prose(line)]
        self._code = _CodeBlock(fence=fence[1], language=fence[2])
        return [*finished, StyledLine(Text(line, "dim"))]

    def preview(self, unfinished_line: str) -> list[StyledLine]:
        """Return the held lines and the one being written, as they look so far."""
        if self._code is not None:
            return [StyledLine(Text(unfinished_line))]
        return [_prose(line) for line in (*self._table_lines, unfinished_line)]

    def end_table(self, width: int) -> list[StyledLine]:
        """Return the held lines, with their columns aligned if that fits in `width`."""
        lines = self._table_lines
        self._table_lines = []
        return _aligned_table(lines, width) or [_prose(line) for line in lines]


class _CodeBlock:
    def __init__(self, fence: str, language: str) -> None:
        self._fence = fence
        self._lexer: Lexer
        try:
            self._lexer = get_lexer_by_name(language)
        except ClassNotFound:
            self._lexer = TextLexer()
        # The earlier lines of a string or a comment that is still open.
        self._context = ""

    def is_closed_by(self, line: str) -> bool:
        marks = line.strip()
        return marks.startswith(self._fence) and not marks.strip(self._fence[0])

    def add_line(self, line: str) -> Text:
        """Return the line in colour. The lexer only says where colours go, and changes no text."""
        text = Text(line)
        source = f"{self._context}{line}\n"
        is_open = False
        if len(source) <= _MAX_CONTEXT_CHARACTERS:
            for offset, token_type, token in self._lexer.get_tokens_unprocessed(source):
                start = offset - len(self._context)
                end = start + len(token)
                for styled_type, style in _CODE_STYLES.items():
                    if token_type in styled_type and end > 0:
                        text.stylize(style, max(start, 0), end)
                is_open = token_type in String or token_type in Comment.Multiline
        self._context = source if is_open else ""
        return text


def _prose(line: str) -> StyledLine:
    if _RULE.fullmatch(line):
        return StyledLine(Text(line, "dim"))
    markers = _LINE_MARKERS.match(line)
    assert markers is not None  # it matches the empty string
    is_indented_code = not markers[1] and markers[0].expandtabs(4).startswith("    ")
    if is_indented_code:
        return StyledLine(Text(line))
    text = Text.assemble((markers[0], "cyan"), _inline(line[markers.end() :]))
    if _HEADING.match(line):
        text.stylize("bold magenta")
    return StyledLine(text, wrap_indent=len(markers[0].expandtabs()))


def _inline(source: str) -> Text:
    text = Text()
    position = 0
    for match in _INLINE.finditer(source):
        text.append(source[position : match.start()])
        position = match.end()
        if match["bold"] is not None:
            words = _inline(match["bold"])
            words.stylize("bold")
            text.append(words)
        else:
            text.append(match[0], _INLINE_STYLES[str(match.lastgroup)])
    return text.append(source[position:])


def _aligned_table(lines: list[str], width: int) -> list[StyledLine]:
    """Return a table with spaces added to its cells, or nothing if it is no table or too wide."""
    if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]):
        return []
    rows = [[_inline(cell) for cell in line.rstrip().split("|")] for line in lines]
    if len({len(row) for row in rows}) > 1:
        return []
    columns = zip(*rows, strict=True)
    column_widths = [max(cell_len(cell.plain) for cell in column) for column in columns]
    if sum(column_widths) + len(column_widths) - 1 > width:
        return []
    aligned = []
    for row in rows:
        for cell, column_width in zip(row, column_widths, strict=True):
            cell.pad_right(column_width - cell_len(cell.plain))
        aligned.append(Text.assemble(("|", "dim")).join(row))
    aligned[0].stylize("bold")
    aligned[1].stylize("dim")
    return [StyledLine(text) for text in aligned]


def wrap(line: StyledLine, width: int) -> list[Text]:
    """Break a line at spaces. A word wider than `width` is left for the terminal to fold."""
    if line.wrap_indent is None:
        return [line.text]
    indent = min(line.wrap_indent, width // 3)
    plain = line.text.plain
    breaks = []
    column = 0
    previous_end = 0
    for word in re.finditer(r"[^ ]+", plain):
        column += cell_len(plain[previous_end : word.end()].expandtabs())
        if column > width and previous_end > line.wrap_indent:
            breaks.append(word.start())
            column = indent + cell_len(word[0])
        previous_end = word.end()
    rows = list(line.text.divide(breaks))
    for row in rows:
        row.rstrip()
    for row in rows[1:]:
        row.pad_left(indent)
    return rows
