"""Reads the rows of a CSV or TSV file."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from exlkit.cli.batch.rows import Row, repeated_name, request_field
from exlkit.util.errors import ExlkitError, short_repr

MAX_ROW_CHARACTERS = 1 << 24

_DELIMITERS = (",", ";", "\t", "|")
# No text holds this character. In a file of one column, commas are part of the prompt.
_NO_DELIMITER = "\x1f"
_HEADER_WITHIN_LINES = 20
_MAX_HEADER_CHARACTERS = 10_000


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]  # in lower case; empty for a column with no heading
    is_spaced: bool  # whether a space follows a delimiter, as in a file that was typed


class _Lines:
    """The lines below the header. It keeps those of the current row, so they can be read again."""

    def __init__(self, lines: Iterator[str], first_number: int) -> None:
        self._lines = lines
        self._returned: deque[str] = deque()
        self.row_lines: list[str] = []
        self.row_start = first_number

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.row_lines.append(line)
        return line

    def start_row(self) -> None:
        self.row_start += len(self.row_lines)
        self.row_lines = []

    def restart_row(self) -> None:
        self._returned.extendleft(reversed(self.row_lines))
        self.row_lines = []

    def end_row_at_first_line(self) -> None:
        self._returned.extendleft(reversed(self.row_lines[1:]))
        del self.row_lines[1:]


def table_rows(lines: Iterator[str], quotes: bool | None) -> Iterator[Row]:
    """Yield the rows under the header.

    With `quotes` true a cell may be quoted, and with false a quote is an ordinary character. None
    is like true, but raises for tab-separated rows that make sense both ways.
    """
    header, lines = _find_header(lines)
    source = _Lines(lines, header.line + 1)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    while True:
        source.start_row()
        try:
            cells = _next_cells(source, header, has_quotes=quotes is not False)
        except csv.Error:
            # A stray quote must not swallow the rows below it.
            source.end_row_at_first_line()
            yield _row_with_stray_quote(source.row_start, source.row_lines[0], header)
            continue
        if cells is None:
            return
        if quotes is None and _may_be_several_rows(source.row_lines, header):
            last_line = source.row_start + len(source.row_lines) - 1
            raise ExlkitError(
                f"Lines {source.row_start} to {last_line} may be one row with a quoted cell, or "
                "several rows with stray quotes. Pass --quotes for one, or --no-quotes for several."
            )
        # Files that were joined end to end repeat their header.
        is_header = len(cells) > 1 and _headings(cells) == header.names
        if any(cell.strip() for cell in cells) and not is_header:
            yield _row(source.row_start, cells, header)


def first_release_rows(lines: Iterator[str]) -> Iterator[Row]:
    """Yield the rows as the first release read them, to recognise the records that it wrote.

    It dropped the spaces that begin a cell, and let a stray quote swallow the lines below.
    """
    header, lines = _find_header(lines)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            yield Row(line, {"last_line": header.line + reader.line_num})
            continue
        if cells is None:
            return
        named_cells = itertools.zip_longest(header.names, cells, fillvalue="")
        fields = {name: cell for name, cell in named_cells if cell.strip()}
        yield Row(line, {"cells": cells} if "" in fields else fields)


def header_line_below_titles(lines: Iterator[str]) -> int | None:
    """Return the number of the header's line, if there is text above it that is passed over."""
    opening = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    header, _ = _find_header(iter(opening))
    above = "".join(opening[: header.line - 1])
    return header.line if above.replace(header.delimiter, "").strip() else None


def is_table_header(line: str) -> bool:
    """Return whether a line names several columns, of which one is the prompt."""
    header = _as_header(1, line, "prompt")
    return header is not None and len(header.names) > 1


def _next_cells(source: _Lines, header: _Header, has_quotes: bool) -> list[str] | None:
    """Read one row's cells, or return None at the end. Raises csv.Error for a stray quote."""

    def read(skips_spaces: bool) -> list[str] | None:
        reader = csv.reader(
            source,
            delimiter=header.delimiter,
            strict=True,
            skipinitialspace=skips_spaces,
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        )
        return next(reader, None)

    cells = read(header.is_spaced)
    if cells is None or not has_quotes or header.delimiter in ("\t", _NO_DELIMITER):
        return cells
    if not any(cell.startswith(" ") and cell.lstrip(" ").startswith('"') for cell in cells):
        return cells
    # A program would have quoted such a cell. If it is bare, someone typed a space before a quote.
    source.restart_row()
    typed_cells = read(skips_spaces=True) or []
    is_same_text = [cell.lstrip(" ") for cell in typed_cells] == [c.lstrip(" ") for c in cells]
    return cells if is_same_text else typed_cells


def _row(line: int, cells: list[str], header: _Header) -> Row:
    fields = {}
    for name, cell in itertools.zip_longest(header.names, cells, fillvalue=""):
        # A line break is a common stop string, so a cell that holds only that is not blank.
        is_line_break = "\n" in cell and request_field(name) is not None
        if not cell.strip() and not is_line_break:
            continue
        if not name:
            advice = f"Put quotes around text that holds {header.delimiter!r}."
            return Row(line, {"cells": cells}, f"It has a cell under no heading. {advice}")
        fields[name] = cell
    return Row(line, fields, delimiter=header.delimiter)


def _row_with_stray_quote(line: int, text: str, header: _Header) -> Row:
    text = text.removesuffix("\n")
    if header.delimiter == "\t":
        # Most programs that write tabs do not quote, so the quote is part of the text.
        return _row(line, text.split("\t"), header)
    return Row(
        line,
        {"text": text},
        "Its quotes are unbalanced. Put quotes around the whole cell and double those inside it, "
        "or pass --no-quotes if no cell is quoted.",
    )


def _may_be_several_rows(row_lines: list[str], header: _Header) -> bool:
    """Return whether lines that quotes join into one row look like rows of their own."""
    if header.delimiter != "\t" or len(row_lines) < 2:
        return False
    first_line, *later_lines = row_lines
    tabs_in_row = len(header.names) - 1
    if first_line.count("\t") != tabs_in_row:
        return False
    # A line that starts with a tab is more likely indented code.
    return any(line.count("\t") == tabs_in_row and line[0] != "\t" for line in later_lines)


def _find_header(lines: Iterator[str]) -> tuple[_Header, Iterator[str]]:
    """Return the header and the lines below it. Titles above it are passed over."""
    opening = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    for required_name in ("prompt", "messages"):
        for number, line in enumerate(opening, 1):
            header = _as_header(number, line, required_name)
            if header is None:
                continue
            repeated = repeated_name([name for name in header.names if name])
            if repeated is not None:
                raise ExlkitError(f"Line {number} has two columns named {repeated}. Rename one.")
            return header, itertools.chain(opening[number:], lines)
    first_text = next((line.strip() for line in opening if line.strip()), "")
    raise ExlkitError(
        f"None of its first {_HEADER_WITHIN_LINES} lines is a header with a column named prompt. "
        f"It starts with {short_repr(first_text)}. Name that column, or pass --format lines."
    )


def _as_header(number: int, line: str, required_name: str) -> _Header | None:
    line = line[:_MAX_HEADER_CHARACTERS]
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = _headings(cells)
        if required_name not in names:
            continue
        if len(names) > 1:
            return _Header(number, delimiter, names, is_spaced=f"{delimiter} " in line)
        if "\t" not in line:
            return _Header(number, _NO_DELIMITER, names, is_spaced=False)
    return None


def _headings(cells: list[str]) -> list[str]:
    names = [cell.removeprefix("\ufeff").strip().lower() for cell in cells]
    if names and not names[0]:
        # pandas gives its index no heading, and reads that back as "Unnamed: 0".
        names[0] = "unnamed: 0" if "index" in names else "index"
    return names
