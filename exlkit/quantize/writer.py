"""Writes a checkpoint's tensors and configs into a folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.tensors import INDEX

SHARD_BYTES = 2 << 30


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_tensors(
    folder: Path,
    tensors: Iterable[tuple[str, NDArray[Any]]],
    *,
    exl2: bool,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write named tensors as safetensors files, holding one shard in memory at a time.

    With `exl2` the files are named as exllamav2's converter names them, and get no index.
    """
    from safetensors.numpy import save_file

    # A shard's name has the number of shards in it, so each is first saved under its index.
    names_by_shard: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(tensors, shard_bytes):
        path = folder / str(len(names_by_shard))
        save_file(shard, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # the package makes its files private
        names_by_shard.append(list(shard))
        total_bytes += sum(values.nbytes for values in shard.values())
        shard.clear()

    count = len(names_by_shard)
    stem = "output" if exl2 else "model"
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_shard):
        numbering = f"-{index + 1:05}-of-{count:05}" if count > 1 else ""
        file_name = f"{stem}{numbering}.safetensors"
        (folder / str(index)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if count > 1 and not exl2:
        index_values = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_json(folder / INDEX, index_values)


def _shards(
    tensors: Iterable[tuple[str, NDArray[Any]]], limit: int
) -> Iterator[dict[str, NDArray[Any]]]:
    """Group the tensors in order, with at most `limit` bytes in a group of more than one."""
    shard: dict[str, NDArray[Any]] = {}
    size = 0
    for name, values in tensors:
        if shard and size + values.nbytes > limit:
            yield shard
            shard = {}
            size = 0
        shard[name] = np.ascontiguousarray(values)
        size += values.nbytes
    yield shard
