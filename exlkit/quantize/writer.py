"""Writes a model folder that appears whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.tensors import INDEX
from exlkit.util.errors import ExlkitError

SHARD_BYTES = 2 << 30


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, and renames it to `target`, which must be absent or empty."""
    from safetensors import SafetensorError

    target = target.resolve()
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        refuse_existing(target)
        staging.mkdir(parents=True)
        yield staging
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        refuse_existing(target)
        if target.exists():
            target.rmdir()  # Windows renames onto nothing, not even an empty folder
        staging.rename(target)
    except (OSError, SafetensorError) as error:
        raise ExlkitError(f"Cannot write {target}: {error}. Nothing was saved.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def refuse_existing(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ExlkitError(f"{target} already exists. Choose a new folder, or remove that one.")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def write_tensors(
    folder: Path,
    tensors: Iterable[tuple[str, NDArray[Any]]],
    *,
    exl2: bool,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Holds one shard in memory at a time. Each format's own tools name the files differently."""
    from safetensors.numpy import save_file

    shards: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(tensors, shard_bytes):
        path = folder / str(len(shards))
        save_file(shard, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # the package makes its files private
        shards.append(list(shard))
        total_bytes += sum(values.nbytes for values in shard.values())
        shard.clear()

    file_of: dict[str, str] = {}
    for index, names in enumerate(shards):
        part = f"-{index + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file_name = f"{'output' if exl2 else 'model'}{part}.safetensors"
        (folder / str(index)).rename(folder / file_name)
        file_of |= dict.fromkeys(names, file_name)
    if len(shards) > 1 and not exl2:
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": file_of})


def _shards(
    tensors: Iterable[tuple[str, NDArray[Any]]], limit: int
) -> Iterator[dict[str, NDArray[Any]]]:
    shard: dict[str, NDArray[Any]] = {}
    size = 0
    for name, values in tensors:
        if shard and size + values.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = np.ascontiguousarray(values)
        size += values.nbytes
    yield shard
