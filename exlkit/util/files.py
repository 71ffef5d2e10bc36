"""Reads text and JSON files, with errors that name the file and the field."""

import io
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from exlkit.util.errors import ExlkitError, shown

MAX_FILE_BYTES = 128 << 20
MAX_CONFIG_BYTES = 32 << 20


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 as Windows saves them, whatever the locale. Lines end in \\n."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ExlkitError(
            f"{source} is not UTF-8 text: byte {error.start} is 0x{data[error.start]:02x}. "
            "Save it as UTF-8."
        ) from None


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return read_within(file, limit, str(path), os.fstat(file.fileno()).st_size)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def read_within(file: BinaryIO, limit: int, source: str, size: int = 0) -> bytes:
    """A pipe or a device has no size, so the reading itself is bounded too."""
    data = bytearray()
    while max(size, len(data)) <= limit:
        if not (piece := file.read(1 << 20)):
            return bytes(data)
        data += piece
    raise ExlkitError(
        f"{source} is over the limit of {limit >> 20} MiB. Check that it is the right file."
    )


def unreadable(path: Path, error: Exception) -> ExlkitError:
    return ExlkitError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    return decode_text(read_bytes(path, limit), str(path))


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Recognises what a failed download leaves in place of a file."""
    if start.startswith(b"version https://git-lfs"):
        raise ExlkitError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs install && git lfs pull` in {path.parent}."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ExlkitError(f"{path} is a web page saved in place of the file. Download it again.")


@dataclass(frozen=True, slots=True)
class Fields:
    """A JSON object and where it came from. A null counts as absent, and no default as required."""

    source: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, limit: int = MAX_CONFIG_BYTES) -> "Fields":
        data = read_bytes(path, limit)
        refuse_placeholder(path, data[:100])
        try:
            values = json.loads(decode_text(data, str(path)))
        except (ValueError, RecursionError) as error:
            raise ExlkitError(
                f"{path} is not valid JSON: {error}. Mend it or download it again."
            ) from None
        if not isinstance(values, dict):
            raise ExlkitError(f"{path} should hold a JSON object, but holds {shown(values)}.")
        return cls(str(path), values)

    @classmethod
    def read_if_present(cls, path: Path) -> "Fields":
        return cls.read(path) if os.path.lexists(path) else cls(str(path), {})

    @property
    def file_name(self) -> str:
        return Path(self.source).name

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def wrong(self, key: str, expected: str) -> ExlkitError:
        found = f"is {shown(self.values[key])}" if key in self.values else "is missing"
        return ExlkitError(f"{self.source}: {key} {found}, and should be {expected}.")

    def section(self, key: str) -> "Fields":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.wrong(key, "an object")
        return Fields(self.source, values)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 2**31:
            raise self.wrong(key, f"a whole number from {least} to 2^31")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_positive(value):
            raise self.wrong(key, "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple):
            raise self.wrong(key, "a list")
        return list(value)


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30 and math.isfinite(value)


def open_text(binary: Any) -> io.TextIOWrapper:
    """A buffered stream as text, in the encodings of `decode_text`, for reading a line at a time.

    Bytes that are not UTF-8 become lone surrogates, so that they spoil only their own line.
    """
    encoding = json.detect_encoding(binary.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(binary, encoding, errors)
