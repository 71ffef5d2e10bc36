"""The output of a batch: one JSON record a row, appended in order, and checked on resuming."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from exlkit.cli.batch.rows import Row
from exlkit.util.errors import ExlkitError

_RECORD_START = b'{"line": '


def open_output(path: Path) -> BinaryIO:
    try:
        file = path.open("a+b")
    except OSError as error:
        raise ExlkitError(f"Cannot write {path}: {error.strerror or error}.") from None
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ExlkitError(f"Another batch is writing {path}. Wait for it to end.") from None
        except OSError:  # a file system without locks
            pass
    return file


def skip_finished(file: BinaryIO, rows: Iterator[Row], source: Path) -> tuple[int, int]:
    """Takes from `rows` those that have a record. Returns their number, and how many had errors.

    A record that a kill cut short is removed. Nothing else in the file ever changes.
    """
    file.seek(0)
    done = failed = end = 0
    for line in file:
        if not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)]):
            file.truncate(end)
            break
        row, record = next(rows, None), _parsed(line)
        if row is None or (record.get("line"), record.get("digest")) != (row.line, row.digest):
            where = f"line {row.line} of {source}" if row else f"any row of {source}"
            raise ExlkitError(
                f"{file.name} belongs to another input: its record {done + 1} is not the result of "
                f"{where}. Choose a new output file, or restore the input."
            )
        done, failed, end = done + 1, failed + bool(record.get("error")), end + len(line)
    file.seek(0, 2)
    return done, failed


def append(file: BinaryIO, record: Mapping[str, Any]) -> None:
    # ASCII, so that no reader splits a record at U+2028, or decodes it in the wrong code page.
    file.write(json.dumps(record).encode() + b"\n")
    file.flush()


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and line.endswith(b"\n") else {}
