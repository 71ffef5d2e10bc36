"""Reads the header of a safetensors file.

It is parsed here because the safetensors package cannot give bfloat16 to NumPy, and does not say
which file is damaged.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exlkit.checkpoint.vision import plain_name
from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import refuse_placeholder, unreadable

MAX_HEADER_BYTES = 32 << 20
# The types that exlkit reads, as NumPy holds them. It has no bfloat16, so that is held as uint16.
DTYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "I16": "<i2", "I32": "<i4", "I64": "<i8"}

_LENGTH_BYTES = 8  # a file starts with the length of its header
_MAX_DIMENSIONS = 8


@dataclass(frozen=True, slots=True)
class Entry:
    """Where one tensor is. `start` counts bytes from the beginning of the file."""

    path: Path
    stored_name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


def read_header(path: Path) -> dict[str, Entry]:
    """Return a file's tensors, under the names that they would have in a plain text model."""
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            header_length = _header_length(path, file.read(100), file_size)
            file.seek(_LENGTH_BYTES)
            header = json.loads(file.read(header_length))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _not_safetensors(path, "its header is not a JSON object")
    header.pop("__metadata__", None)

    entries = entries_of(path, header, data_start=_LENGTH_BYTES + header_length)
    needed_size = max((entry.start + entry.nbytes for entry in entries.values()), default=0)
    if file_size < needed_size:
        raise _cut_short(path, file_size, needed_size)
    # With tensors that overlap, a small file could fill any amount of memory.
    if sum(entry.nbytes for entry in entries.values()) > file_size:
        raise _not_safetensors(path, "its tensors overlap")
    return entries


def entries_of(path: Path, header: Mapping[str, object], data_start: int) -> dict[str, Entry]:
    """Check a parsed header, and return its tensors under their plain names."""
    return {
        plain_name(name): _entry(path, name, fields, data_start) for name, fields in header.items()
    }


def _header_length(path: Path, first_bytes: bytes, file_size: int) -> int:
    refuse_placeholder(path, first_bytes)
    length = int.from_bytes(first_bytes[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise _not_safetensors(
            path,
            f"it starts with {short_repr(first_bytes[:16])}, which is not the length of a header "
            f"of up to {MAX_HEADER_BYTES >> 20} MiB",
        )
    if file_size < _LENGTH_BYTES + length:
        raise _cut_short(path, file_size, _LENGTH_BYTES + length)
    return length


def _entry(path: Path, name: str, fields: object, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if 0 <= start <= end and _is_shape(shape) and _fills(dtype, shape, end - start):
                return Entry(path, name, dtype, tuple(shape), data_start + start, end - start)
    raise _not_safetensors(path, f"its entry for {short_repr(name)} is {short_repr(fields)}")


def _is_shape(sizes: list[object]) -> bool:
    return len(sizes) <= _MAX_DIMENSIONS and all(type(size) is int and size >= 0 for size in sizes)


def _fills(dtype: str, shape: list[int], nbytes: int) -> bool:
    """Return whether a tensor takes exactly so many bytes. One of another type is never read."""
    return dtype not in DTYPES or math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize == nbytes


def _not_safetensors(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a safetensors file: {reason}. Download it again.")


def _cut_short(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut short: it has {size:,} bytes and needs at least {needed:,}. "
        "Download it again."
    )
