"""The tensors of a folder's safetensors files, which are read one at a time."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.headers import DTYPES, Entry, read_header
from exlkit.util.errors import CheckpointError, Problems, errors_as
from exlkit.util.files import JsonObject, unreadable

INDEX = "model.safetensors.index.json"
FLOATS = ("F16", "BF16", "F32")

_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>00\d{3})\.safetensors")
_FILE_NAME = re.compile(r"[^/\\\0]{1,200}\.\w+")


class Tensors:
    """The tensors in some files, by name. Making one reads only the files' headers.

    `has_values` is False for tensors that are only described, and so cannot be read.
    """

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        self.folder = folder or paths[0].parent
        self.entries: dict[str, Entry] = {}
        self.has_values = True
        problems = Problems()
        for path in paths:
            with problems.collect():
                self._add_header(read_header(path))
        problems.raise_any()

    @classmethod
    def without_values(cls, folder: Path, headers: Sequence[Mapping[str, Entry]]) -> "Tensors":
        """Describe tensors whose files are not in the folder, by a header for each file."""
        tensors = cls([], folder)
        tensors.has_values = False
        for header in headers:
            tensors._add_header(header)
        return tensors

    @classmethod
    def in_folder(cls, folder: Path) -> "Tensors":
        """Open the files that the folder's index lists, or else all of its safetensors files."""
        present = weight_files(folder)
        if not present:
            raise no_weights(folder)
        wanted = indexed_files(folder)
        # Converters copy the source model's index, which then names none of the files here.
        if not any(path.exists() for path in wanted):
            wanted = sorted({shard for path in present for shard in _sibling_shards(path)})
        problems = Problems()
        if missing := [path.name for path in wanted if not os.path.lexists(path)]:
            names = ", ".join(missing[:20])
            problems.messages.append(f"{folder} lacks {names}. Download it again.")
        with problems.collect():
            tensors = cls([path for path in wanted if os.path.lexists(path)])
        problems.raise_any()
        return tensors

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def check_present(self, name: str, dtypes: Sequence[str]) -> Entry:
        """Return a tensor's entry, and raise unless it is there with one of these types."""
        if name not in self.entries:
            raise CheckpointError(
                f"The weights in {self.folder} lack {name}. "
                "A shard may be missing, or config.json may belong to another model."
            )
        entry = self.entries[name]
        if entry.dtype not in dtypes:
            raise self.damaged(name, f"has type {entry.dtype}, and should be {' or '.join(dtypes)}")
        return entry

    def check(self, name: str, dtypes: Sequence[str], *shape: int | None) -> tuple[int, ...]:
        """Return a tensor's shape, and raise unless it is `shape`, in which None is any size."""
        entry = self.check_present(name, dtypes)
        is_right = len(entry.shape) == len(shape) and all(
            found > 0 and wanted in (None, found)
            for found, wanted in zip(entry.shape, shape, strict=True)
        )
        if not is_right:
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise CheckpointError(
                f"{entry.path}: {name} has shape {list(entry.shape)}, but config.json implies "
                f"[{expected}]. Check that the config and the weights are of the same model."
            )
        return entry.shape

    def damaged(self, name: str, fault: str) -> CheckpointError:
        """Return the error to raise for a tensor. `fault` completes "NAME ...", as "is empty"."""
        return CheckpointError(
            f"{self.entries[name].path}: {name} {fault}. "
            "The file is damaged, or in a format that exlkit does not read."
        )

    def read(self, name: str) -> NDArray[Any]:
        """Read a tensor into a new array. A bfloat16 tensor comes as uint16.

        The file is not mapped, since its pages would count as this process's memory during a load.
        """
        assert self.has_values
        entry = self.entries[name]
        values = np.empty(entry.shape, DTYPES[entry.dtype])
        try:
            with entry.path.open("rb") as file:
                file.seek(entry.start)
                bytes_read = file.readinto(values.reshape(-1).view(np.uint8).data)
        except OSError as error:
            with errors_as(CheckpointError):
                raise unreadable(entry.path, error) from None
        if bytes_read != entry.nbytes:
            raise self.damaged(name, "is cut short")
        return values

    def read_words(self, name: str) -> NDArray[np.uint32]:
        """Read a tensor of packed bits, which files store as signed integers."""
        return self.read(name).view(np.uint32)

    def _add_header(self, header: Mapping[str, Entry]) -> None:
        for name, entry in header.items():
            if name in self.entries:
                path = entry.path
                raise CheckpointError(
                    f"{self.entries[name].path.name} and {path.name} in {self.folder} both hold "
                    f"{name}. Keep one set of weights in a folder, and move the other."
                )
        self.entries |= header


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Convert a float tensor that `Tensors.read` gave, in which uint16 stands for bfloat16."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's safetensors files, without hidden ones such as macOS leaves."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix == ".safetensors" and not path.name.startswith(".")
    )


def no_weights(folder: Path) -> CheckpointError:
    """Return the error for a folder without safetensors files, with advice on what it has."""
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
    return CheckpointError(f"{folder} has no .safetensors weights. {advice}")


def _sibling_shards(path: Path) -> list[Path]:
    """Return a file, and all the other shards that a name like x-00001-of-00003 promises."""
    match = _SHARD_NAME.fullmatch(path.name)
    if match is None:
        return [path]
    shards = [
        path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}.safetensors")
        for number in range(int(match["count"]) + 1)
    ]
    counts_from_zero = shards[0].exists()
    return [path, *(shards[:-1] if counts_from_zero else shards[1:])]


def indexed_files(folder: Path) -> list[Path]:
    """Return the files that the index lists, which are none if there is no index."""
    index = JsonObject.read_if_present(folder / INDEX)
    names = list(index.get_object("weight_map").values.values())
    if not all(isinstance(name, str) and _FILE_NAME.fullmatch(name) for name in names):
        expected = "a table of tensors and the files beside it that hold them"
        raise index.invalid("weight_map", expected)
    return [folder / name for name in sorted(set(names))]
