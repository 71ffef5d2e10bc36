"""Reads and writes text and JSON files, with errors that name the file and the field."""

import errno
import io
import json
import math
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from exlkit.util.errors import ExlkitError, short_repr

MAX_FILE_BYTES = 128 << 20
MAX_CONFIG_BYTES = 32 << 20


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, or the UTF-16 and UTF-32 that Windows saves, and end lines with a line feed.

    `source` names the data in the error that other bytes raise.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ExlkitError(
            f"{source} is not UTF-8 text: byte {error.start} is 0x{data[error.start]:02x}. "
            "Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n")


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's contents, or raise if it is unreadable or longer than `limit` bytes."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return read_within(file, limit, str(path), size)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def read_within(file: BinaryIO, limit: int, source: str, size: int = 0) -> bytes:
    """Read an open file to its end, and raise once it is known to exceed `limit` bytes.

    `size` is the file's length where that is known. A pipe or a device has none.
    """
    data = bytearray()
    while max(size, len(data)) <= limit:
        piece = file.read(1 << 20)
        if not piece:
            return bytes(data)
        data += piece
    raise ExlkitError(
        f"{source} is over the limit of {limit >> 20} MiB. Check that it is the right file."
    )


def unreadable(path: Path, error: Exception) -> ExlkitError:
    """Return the error to raise when the system refuses to read `path`."""
    reason = getattr(error, "strerror", None) or error
    return ExlkitError(f"Cannot read {path}: {reason}.")


def unwritable(path: Path, error: Exception) -> ExlkitError:
    """Return the error to raise when the system refuses to write `path`."""
    reason = getattr(error, "strerror", None) or error
    return ExlkitError(f"Cannot write {path}: {reason}.")


@contextmanager
def replace_file(path: Path) -> Iterator[BinaryIO]:
    """Give a new file to write, which takes the place of `path` only if the block succeeds.

    An existing file keeps its permissions, and a symbolic link keeps pointing at it.
    """
    target = Path(os.path.realpath(path))
    # The name is short, so that it fits wherever the target's own name does.
    staging = target.parent / f".exlkit-{secrets.token_hex(4)}"
    try:
        with staging.open("xb") as file:
            if target.exists():
                _copy_permissions(target, staging)
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(target)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with suppress(OSError):
            staging.unlink()


def _copy_permissions(original: Path, replacement: Path) -> None:
    if not os.access(original, os.W_OK):
        raise PermissionError(errno.EACCES, "It is read-only")
    status = original.stat()
    if sys.platform != "win32":
        with suppress(OSError):  # only root may give a file away
            os.chown(replacement, status.st_uid, status.st_gid)
    replacement.chmod(stat.S_IMODE(status.st_mode))


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """Return the text of a file of at most `limit` bytes, whatever the locale is.

    As with `open`, every kind of line ending becomes a line feed.
    """
    return decode_text(read_bytes(path, limit), str(path)).replace("\r", "\n")


def open_text(binary: Any) -> io.TextIOWrapper:
    """Wrap a buffered stream to be read a line at a time, in the encodings of `decode_text`.

    Bytes that are not UTF-8 become lone surrogates, so that they spoil only their own line.
    """
    encoding = json.detect_encoding(binary.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(binary, encoding, errors)


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raise if a file's first bytes are those that a failed download leaves in its place."""
    if start.startswith(b"version https://git-lfs"):
        raise ExlkitError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs install && git lfs pull` in {path.parent}."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ExlkitError(f"{path} is a web page saved in place of the file. Download it again.")


def read_json(path: Path, limit: int, remedy: str) -> Any:
    """Return the value in a JSON file. `remedy` ends the message of a syntax error."""
    data = read_bytes(path, limit)
    refuse_placeholder(path, data[:100])
    try:
        return json.loads(decode_text(data, str(path)))
    except (ValueError, RecursionError) as error:
        raise ExlkitError(f"{path} is not valid JSON: {error}. {remedy}") from None


@dataclass(frozen=True, slots=True)
class JsonObject:
    """A JSON object that remembers its file, so that a bad value's error can name both.

    A null counts as absent. A typed getter that is given no default requires the key.
    """

    source: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, limit: int = MAX_CONFIG_BYTES) -> "JsonObject":
        """Parse a file that must hold one JSON object."""
        values = read_json(path, limit, remedy="Mend it or download it again.")
        if not isinstance(values, dict):
            raise ExlkitError(f"{path} should hold a JSON object, but holds {short_repr(values)}.")
        return cls(str(path), values)

    @classmethod
    def read_if_present(cls, path: Path) -> "JsonObject":
        """Parse an optional file. A missing one gives an empty object, but a broken link raises."""
        return cls.read(path) if os.path.lexists(path) else cls(str(path), {})

    @property
    def file_name(self) -> str:
        return Path(self.source).name

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def get_object(self, key: str) -> "JsonObject":
        """Return a nested object, which is empty if the key is absent."""
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise self.invalid(key, "an object")
        return JsonObject(self.source, values)

    def get_list(self, key: str) -> list[Any]:
        """Return a list, which is empty if the key is absent."""
        value = self.get(key, [])
        if not isinstance(value, list | tuple):
            raise self.invalid(key, "a list")
        return list(value)

    def get_int(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """Return a whole number that fits 32 bits. Some writers save one as `4096.0`."""
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 2**31:
            raise self.invalid(key, f"a whole number from {least} to 2^31")
        return value

    def get_positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_positive(value):
            raise self.invalid(key, "a number above 0")
        return float(value)

    def get_bool(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def get_str(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def invalid(self, key: str, expected: str) -> ExlkitError:
        """Return the error to raise when a key's value is not what `expected` describes."""
        found = f"is {short_repr(self.values[key])}" if key in self.values else "is missing"
        return ExlkitError(f"{self.source}: {key} {found}, and should be {expected}.")


def is_positive(value: Any) -> bool:
    """Return whether a JSON value is a number above 0 that float32 can hold."""
    return type(value) in (int, float) and 0 < value < 1e30 and math.isfinite(value)
