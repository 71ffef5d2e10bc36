"""Reads a file of prompts, one row at a time: JSON Lines, CSV or plain lines."""

import csv
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import open_text, unreadable

MAX_LINE_CHARACTERS = 1 << 24
FORMATS = ("jsonl", "csv", "lines")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_HEADER_WITHIN = 20  # lines
# Not a character of any text. With one column, commas and semicolons are part of the prompt.
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    is_typed: bool = True  # False where every value is text, as in CSV

    @property
    def digest(self) -> str:
        """Of what the row says, so that saving the file in another encoding changes nothing."""
        return hashlib.sha256(json.dumps(self.fields, sort_keys=True).encode()).hexdigest()[:16]


def format_of(path: Path) -> str:
    return _BY_SUFFIX.get(path.suffix.lower(), "lines")


def read_rows(path: Path, format_name: str) -> Iterator[Row]:
    """Blank rows are skipped. A bad row has an error, and only a bad file raises."""
    reader = {"jsonl": _json_rows, "csv": _csv_rows, "lines": _plain_rows}[format_name]
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise ExlkitError("It is a workbook or an archive. Save it as CSV, or unpack it.")
            yield from map(_checked, reader(_lines(open_text(file))))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ExlkitError, UnicodeError) as error:
        raise ExlkitError(f"{path}: {error}") from None


def _lines(text: Any) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_LINE_CHARACTERS)):
            return
        if len(line) == MAX_LINE_CHARACTERS:
            raise ExlkitError(
                f"Line {number} is over {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
        yield line


def _checked(row: Row) -> Row:
    try:
        json.dumps(row.fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return Row(row.line, row.fields, "It is not UTF-8 text. Save the file as UTF-8.")
    return row


def _plain_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(number, {"prompt": line.removesuffix("\n")})


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip() in ("[", "{", "[{") and number == 1:
            raise ExlkitError("It is one JSON document. Write each row on a line of its own.")
        if not line.strip():
            continue
        try:
            value = json.loads(line.removeprefix("\ufeff"))  # joined files keep their BOMs
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is too long or too deeply nested")
            yield Row(number, {"text": line.strip()}, f"It is not valid JSON: {reason}.")
        else:
            fields = value if isinstance(value, dict) else {"prompt": value}
            yield Row(number, {key.strip().lower(): one for key, one in fields.items()})


def _csv_rows(lines: Iterator[str]) -> Iterator[Row]:
    header_line, delimiter, names = _find_header(lines)
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        first = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            last = header_line + reader.line_num
            fault = f"Its quotes are unbalanced ({error}), which spoils lines {first} to {last}."
            yield Row(first, {"last_line": last}, fault)
            continue
        if cells is None:
            return
        pairs = [
            pair for pair in itertools.zip_longest(names, cells, fillvalue="") if pair[1].strip()
        ]
        if any(not name for name, _ in pairs):
            fault = (
                f"It has a cell under no heading. Put quotes around text that holds {delimiter!r}."
            )
            yield Row(first, {"cells": cells}, fault)
        elif pairs:
            yield Row(first, dict(pairs), is_typed=False)


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The first line with a column named prompt. Titles above it are passed over."""
    opening = ""
    for number, line in zip(range(1, _HEADER_WITHIN + 1), lines, strict=False):
        opening = opening or line.strip()
        for delimiter in (",", ";", "\t", "|"):
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            names = [cell.strip().lower() for cell in cells]
            if "prompt" not in names or (len(names) == 1 and "\t" in line):
                continue
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ExlkitError(f"Line {number} has two columns named {twice[0]}. Rename one.")
            names[0] = names[0] or "index"  # pandas gives that column no heading
            return number, delimiter if len(names) > 1 else _NO_DELIMITER, names
    raise ExlkitError(
        f"None of its first {_HEADER_WITHIN} lines is a header with a column named prompt. It "
        f"starts with {short_repr(opening)}. Name that column, or pass --format lines."
    )
