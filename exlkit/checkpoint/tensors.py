"""The tensors of a folder's safetensors files, read one at a time.

The headers are parsed here because the safetensors package cannot give bfloat16 to NumPy, and does
not say which file is damaged. A bfloat16 tensor is held as uint16.
"""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.vision import plain_name
from exlkit.util.errors import ExlkitError, Problems, short_repr
from exlkit.util.files import JsonObject, refuse_placeholder, unreadable

MAX_HEADER_BYTES = 32 << 20
INDEX = "model.safetensors.index.json"
FLOATS = ("F16", "BF16", "F32")

_DTYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    stored_name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


class Tensors:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self.entries: dict[str, Entry] = {}
        problems = Problems()
        for path in paths:
            with problems.collect():
                header = _read_header(path)
                if twice := next((name for name in header if name in self.entries), None):
                    raise ExlkitError(
                        f"{self.entries[twice].path.name} and {path.name} in {self.folder} both "
                        f"hold {twice}. Keep one set of weights in a folder, and move the other."
                    )
                self.entries |= header
        problems.raise_any()

    @classmethod
    def in_folder(cls, folder: Path) -> "Tensors":
        if not (present := weight_files(folder)):
            raise no_weights(folder)
        wanted = _indexed_files(folder)
        # Converters copy the source model's index, which then names none of the files here.
        if not any(path.exists() for path in wanted):
            wanted = sorted({shard for path in present for shard in _sibling_shards(path)})
        problems = Problems()
        if missing := [path.name for path in wanted if not os.path.lexists(path)]:
            problems.messages.append(
                f"{folder} lacks {', '.join(missing[:20])}. Download it again."
            )
        with problems.collect():
            tensors = cls([path for path in wanted if os.path.lexists(path)])
        problems.raise_any()
        return tensors

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def check_present(self, name: str, dtypes: Sequence[str]) -> Entry:
        if name not in self.entries:
            raise ExlkitError(
                f"The weights in {self.folder} lack {name}. "
                "A shard may be missing, or config.json may belong to another model."
            )
        entry = self.entries[name]
        if entry.dtype not in dtypes:
            raise self.damaged(name, f"has type {entry.dtype}, and should be {' or '.join(dtypes)}")
        return entry

    def check(self, name: str, dtypes: Sequence[str], *shape: int | None) -> tuple[int, ...]:
        """Returns the tensor's shape. None stands for any size above 0."""
        entry = self.check_present(name, dtypes)
        if len(entry.shape) != len(shape) or not all(
            found > 0 and wanted in (None, found)
            for found, wanted in zip(entry.shape, shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ExlkitError(
                f"{entry.path}: {name} has shape {list(entry.shape)}, but config.json implies "
                f"[{expected}]. Check that the config and the weights are of the same model."
            )
        return entry.shape

    def damaged(self, name: str, fault: str) -> ExlkitError:
        return ExlkitError(
            f"{self.entries[name].path}: {name} {fault}. "
            "The file is damaged, or in a format that exlkit does not read."
        )

    def read(self, name: str) -> NDArray[Any]:
        """Read, not mapped: mapped pages would count as this process's memory while it loads."""
        entry = self.entries[name]
        values = np.empty(entry.shape, _DTYPES[entry.dtype])
        try:
            with entry.path.open("rb") as file:
                file.seek(entry.start)
                if file.readinto(values.reshape(-1).view(np.uint8).data) != entry.nbytes:
                    raise self.damaged(name, "is cut short")
        except OSError as error:
            raise unreadable(entry.path, error) from None
        return values

    def read_words(self, name: str) -> NDArray[np.uint32]:
        return self.read(name).view(np.uint32)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def weight_files(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if path.suffix == ".safetensors")
    return sorted(path for path in found if not path.name.startswith("."))


def _sibling_shards(path: Path) -> list[Path]:
    """All that its name promises. Some tools count from 0."""
    found = re.fullmatch(r"(.*-)\d{5}(-of-(00\d{3})\.safetensors)", path.name)
    if not found:
        return [path]
    shards = [path.with_name(f"{found[1]}{n:05}{found[2]}") for n in range(int(found[3]) + 1)]
    return [path, *(shards[:-1] if shards[0].exists() else shards[1:])]


def _indexed_files(folder: Path) -> list[Path]:
    index = JsonObject.read_if_present(folder / INDEX)
    names = list(index.get_object("weight_map").values.values())
    if not all(
        isinstance(name, str) and re.fullmatch(r"[^/\\\0]{1,200}\.\w+", name) for name in names
    ):
        raise index.invalid(
            "weight_map", "a table of tensors and the files beside it that hold them"
        )
    return [folder / name for name in sorted(set(names))]


def no_weights(folder: Path) -> ExlkitError:
    suffixes = {path.suffix for path in folder.iterdir()}
    if nested := next(folder.glob("*/*.safetensors"), None):
        advice = f"There are some in {nested.parent}: name that folder, or move them up."
    elif ".gguf" in suffixes:
        advice = "GGUF files are for llama.cpp; get a GPTQ, EXL2 or float version of the model."
    elif suffixes & {".bin", ".pt", ".pth"}:
        advice = "Pickle files (.bin, .pt) can run code, so exlkit never opens them. Convert them."
    else:
        advice = (
            "EXL2 repositories often keep each bitrate on a branch: name one, as in NAME@4.0bpw."
        )
    return ExlkitError(f"{folder} has no .safetensors weights. {advice}")


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            opening = file.read(100)
            refuse_placeholder(path, opening)
            length = int.from_bytes(opening[:8], "little")
            if length > MAX_HEADER_BYTES:
                raise _not_safetensors(
                    path,
                    f"it starts with {short_repr(opening[:16])}, which is not the length of a "
                    "header of "
                    f"up to {MAX_HEADER_BYTES >> 20} MiB",
                )
            if size < 8 + length:
                raise _cut_short(path, size, 8 + length)
            file.seek(8)
            header = json.loads(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _not_safetensors(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    entries = {
        plain_name(name): _entry(path, name, fields, 8 + length) for name, fields in header.items()
    }
    if size < (needed := max((e.start + e.nbytes for e in entries.values()), default=0)):
        raise _cut_short(path, size, needed)
    if sum(entry.nbytes for entry in entries.values()) > size:  # a small file could fill any memory
        raise _not_safetensors(path, "its tensors overlap")
    return entries


def _entry(path: Path, name: str, fields: object, data_start: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            0 <= start <= end and len(shape) <= 8 and all(type(n) is int and n >= 0 for n in shape)
        ):
            known = dtype in _DTYPES
            if not known or math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize == end - start:
                return Entry(path, name, dtype, tuple(shape), data_start + start, end - start)
    raise _not_safetensors(path, f"its entry for {short_repr(name)} is {short_repr(fields)}")


def _not_safetensors(path: Path, reason: str) -> ExlkitError:
    return ExlkitError(f"{path} is not a safetensors file: {reason}. Download it again.")


def _cut_short(path: Path, size: int, needed: int) -> ExlkitError:
    return ExlkitError(
        f"{path} is cut short: it has {size:,} bytes and needs at least {needed:,}. "
        "Download it again."
    )
