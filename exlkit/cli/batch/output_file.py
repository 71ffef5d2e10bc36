"""A batch's output: one JSON record a row, in the input's order, which a later run can resume."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from exlkit.cli.batch.input_file import InputFile
from exlkit.cli.batch.records import Record
from exlkit.cli.batch.rows import Row
from exlkit.util.errors import ExlkitError
from exlkit.util.files import replace_file, unwritable

# How every record begins, with 0 in place of the line's number.
_RECORD_START = b'{"line": 0, "text": '


class OutputFile:
    """An output that is locked against other runs. Opening and reading it change nothing."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file

    def records(self) -> Iterator[Record]:
        """Yield the stored records. A last one that a kill cut short is left out."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.isspace() or _is_cut_short(line):
                    continue
                record = _parse_record(line)
                if record is None:
                    raise ExlkitError(
                        f"{self.path} is not the output of a batch: its line {number} is no "
                        "record. Choose a new output file."
                    )
                yield record

    def paired_with(
        self, source: InputFile, is_dispensable: Callable[[Record], bool]
    ) -> Iterator[tuple[Row, Record | None]]:
        """Yield each row with its record, or with None if it has none.

        A record that is of no row raises, unless `is_dispensable` says that it may be passed over.
        """

        def pass_over(record: Record) -> None:
            if is_dispensable(record):
                return
            advice = "Choose a new output file, or restore the input."
            if record.get("error"):
                advice += " If you mended that row, add --retry-errors."
            raise ExlkitError(
                f"{self.path} belongs to another input: its record for line {record['line']} is "
                f"not the result of that line of {source.path}. {advice}"
            )

        records = self.records()
        record = next(records, None)
        for row in source.rows():
            own_record = None
            while record is not None and record["line"] <= row.line and own_record is None:
                if record["line"] == row.line and record["digest"] == row.digest:
                    own_record = record
                else:
                    pass_over(record)
                record = next(records, None)
            yield row, own_record
        while record is not None:
            pass_over(record)
            record = next(records, None)

    def append(self, records: Iterable[Record]) -> None:
        """Write each record as soon as it arrives, so that a kill loses none."""
        self._mend_last_line()
        for record in records:
            try:
                self._file.write(_as_line(record))
                self._file.flush()
            except OSError as error:
                raise unwritable(self.path, error) from None

    def replace(self, records: Iterable[Record]) -> None:
        """Put these records in place of the stored ones, all at once. Nothing may follow this."""
        with replace_file(self.path) as file:
            file.writelines(map(_as_line, records))
            if sys.platform == "win32":
                self._file.close()  # Windows cannot replace a file that is open

    def _mend_last_line(self) -> None:
        """Remove a record that a kill cut short, or end a whole one that lacks its line break."""
        self._file.seek(0)
        last_line = b"\n"
        for line in self._file:
            last_line = line
        if _is_cut_short(last_line):
            self._file.truncate(self._file.tell() - len(last_line))
        elif not last_line.endswith(b"\n"):
            self._file.write(b"\n")


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    """Open or create an output. Raises if another run is writing it."""
    try:
        file = path.open("a+b")
    except OSError as error:
        raise unwritable(path, error) from None
    try:
        _lock(file, path)
        yield OutputFile(path, file)
    finally:
        with suppress(OSError):  # a write that failed has been reported, and would fail again
            file.close()


def is_from_first_release(path: Path) -> bool:
    """Return whether an output was begun by the first release, whose records have no `run`."""
    try:
        with path.open("rb") as file:
            record = _parse_record(file.readline())
    except OSError:
        return False
    return record is not None and "run" not in record


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ExlkitError(f"Another batch is writing {path}. Wait for it to end.") from None
    except OSError:
        pass  # the file system has no locks


def _as_line(record: Record) -> bytes:
    # ASCII, so that no reader splits a record at U+2028, or decodes it in the wrong code page.
    return json.dumps(record).encode() + b"\n"


def _parse_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"line": int(), "digest": str()} if isinstance(record.get("run", {}), dict):
            return dict(record)
    return None


def _is_cut_short(line: bytes) -> bool:
    """Return whether a line is the start of a record, and not a whole JSON value of any kind."""
    if line.endswith(b"\n"):
        return False
    # After a power cut, some file systems fill what was not written with zeros.
    start = re.sub(rb"\d+", b"0", line.rstrip(b"\0")[:100], count=1)[: len(_RECORD_START)]
    if not _RECORD_START.startswith(start):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False
