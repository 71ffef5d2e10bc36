"""Reads a batch's input, one row at a time: JSON Lines, a table, or a prompt on each line."""

import itertools
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from exlkit.cli.batch import table
from exlkit.cli.batch.rows import Row, repeated_name
from exlkit.util.errors import ExlkitError
from exlkit.util.files import open_text, unreadable

FORMATS = ("jsonl", "csv", "lines")

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
}
# The first bytes of .xlsx and .zip, of .xls, of .gz and of .parquet files.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")
_ONE_ROW_A_LINE = (
    "Write each row on a line of its own. In pandas that is to_json(orient='records', lines=True)."
)

_log = logging.getLogger(__name__)


class InputFile:
    """The input as it was when the run began. Its rows can be read any number of times, in turn."""

    def __init__(self, path: Path, copy: IO[bytes], format_name: str, quotes: bool | None) -> None:
        self.path = path
        self._copy = copy
        self._format_name = format_name
        self._quotes = quotes

    def rows(self) -> Iterator[Row]:
        """Yield every row that is not blank. A bad row has an error, and only a bad file raises."""
        readers: dict[str, Callable[[Iterator[str]], Iterator[Row]]] = {
            "jsonl": _json_rows,
            "csv": lambda lines: table.table_rows(lines, self._quotes),
            "lines": _plain_rows,
        }
        with self._lines() as lines:
            for row in readers[self._format_name](lines):
                yield _with_encoding_checked(row)

    def first_release_digests(self) -> set[tuple[int, str]]:
        """Return each row's line and digest in the first release, which misread some tables."""
        if self._format_name != "csv":
            return set()
        with self._lines() as lines:
            return {(row.line, row.digest) for row in table.first_release_rows(lines)}

    def warn_if_not_plain_lines(self) -> None:
        """Warn of a table or JSON whose file name makes it count as a prompt on each line."""
        with self._lines() as lines:
            first_line = next(lines, "")
        if table.is_table_header(first_line):
            likely_format = "csv"
        elif first_line.startswith('{"') and first_line.rstrip().endswith("}"):
            likely_format = "jsonl"
        else:
            return
        _log.warning(
            "Each line of %s is taken as a prompt, but the file looks like %s. "
            "Pass --format %s to read it so, or --format lines to silence this.",
            *(self.path, likely_format.upper(), likely_format),
        )

    def warn_of_titles(self) -> None:
        """Say which lines of a table are left out, since a row can pass for the header."""
        if self._format_name != "csv":
            return
        with self._lines() as lines:
            header_line = table.header_line_below_titles(lines)
        if header_line is not None:
            _log.warning(
                "Line %d of %s is taken as the header, and the text above it is passed over.",
                *(header_line, self.path),
            )

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        # The text wrapper closes what it wraps, so it gets a file object of its own.
        with open(self._copy.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            try:
                if file.peek(8).startswith(_BINARY_SIGNATURES):
                    raise ExlkitError(
                        "It is a workbook or an archive. Save it as CSV, or unpack it."
                    )
                yield _bounded_lines(open_text(file))
            except (ExlkitError, UnicodeError) as error:
                raise ExlkitError(f"{self.path}: {error}") from None


@contextmanager
def open_input(path: Path, format_name: str | None, quotes: bool | None) -> Iterator[InputFile]:
    """Copy the input to a temporary file, so that saving over it cannot disturb a long run."""
    with tempfile.TemporaryFile() as copy:
        _copy_file(path, copy)
        state_at_start = _size_and_time(path)
        format_by_name = _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "lines")
        source = InputFile(path, copy, format_name or format_by_name, quotes)
        if format_name is None and format_by_name == "lines":
            source.warn_if_not_plain_lines()
        source.warn_of_titles()
        yield source
    if _size_and_time(path) != state_at_start:
        _log.warning("%s changed during the run, which used it as it was at the start.", path)


def _copy_file(path: Path, copy: IO[bytes]) -> None:
    try:
        original = path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        with original:
            shutil.copyfileobj(original, copy)
        copy.flush()
    except OSError as error:
        raise ExlkitError(
            f"Cannot copy {path} into {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder that has room for it."
        ) from None


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(table.MAX_ROW_CHARACTERS)
        if not line:
            return
        if len(line) == table.MAX_ROW_CHARACTERS:
            raise ExlkitError(f"Line {number} is over {len(line):,} characters. Split it.")
        yield line


def _with_encoding_checked(row: Row) -> Row:
    """Give the row an error if it holds the lone surrogates that stand for undecodable bytes."""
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
    numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    opening = list(itertools.islice(numbered_lines, 2))
    if opening and _is_json_document(opening[0][1].strip(), is_only_line=len(opening) == 1):
        raise ExlkitError(f"It is one JSON document. {_ONE_ROW_A_LINE}")
    for number, line in itertools.chain(opening, numbered_lines):
        yield _json_row(number, line)


def _is_json_document(first_line: str, is_only_line: bool) -> bool:
    """Return whether the file holds all its rows in one value, as `json.dump` and pandas write."""
    if first_line in ("[", "{", "[{") or (first_line[0] == "[" and first_line[-1] == ","):
        return True
    if not is_only_line:
        return False
    match _json_row(1, first_line).fields:
        case {"prompt": [{"role": _}, *_] | [int(), *_]}:
            return False  # one chat, or one list of token ids
        case {"prompt": [_, *_] | dict()} | {"0": dict()}:
            return True
        case {"data": list(), **others}:
            return "columns" in others or others.keys() == {"schema"}
    return False


def _json_row(number: int, line: str) -> Row:
    outermost_keys: list[str] = []

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        outermost_keys[:] = [key for key, _ in pairs]  # the outermost object is built last
        return dict(pairs)

    try:
        # Files that were joined end to end keep a byte order mark each.
        value = json.loads(line.removeprefix("\ufeff"), object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return Row(number, {"text": line.strip()}, f"It is not valid JSON: {reason}.")
    except (ValueError, RecursionError):
        reason = "it is too long or too deeply nested"
        return Row(number, {"text": line.strip()}, f"It is not valid JSON: {reason}.")
    if not isinstance(value, dict):
        return Row(number, {"prompt": value})
    repeated = repeated_name(outermost_keys)
    if repeated is not None:
        return Row(number, value, f"It has two keys named {repeated}. Remove one.")
    return Row(number, value)
