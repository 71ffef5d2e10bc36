"""Makes a model's folder appear whole or not at all.

The files are written in a hidden staging folder, which holds a lock for as long as its process
lives, and are then moved into place. Moving needs both places to be on one file system. So the
staging folder is beside a target that does not exist yet, and inside one that does, which may be a
mount point.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from exlkit.util.errors import ExlkitError

_LOCK = "lock"
_LAST_FILE = "config.json"  # without it, a folder that was only partly filled cannot load


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Give a folder to fill, whose contents become those of `target` if the block succeeds.

    `target` must be absent or empty. What killed runs left of it is removed first.
    """
    from filelock import FileLock
    from safetensors import SafetensorError

    target = target.resolve()
    refuse_existing(target)
    parent = target if target.exists() else target.parent
    staging = parent / f".{target.name}.{secrets.token_hex(4)}.partial"
    try:
        _remove_abandoned(target)
        staging.mkdir(parents=True)
        with FileLock(staging / _LOCK):
            files = staging / "files"
            files.mkdir()
            yield files
            _flush(files)
            refuse_existing(target)
            _move_into_place(files, target)
    except (OSError, SafetensorError) as error:
        raise ExlkitError(f"Cannot write {target}: {error}. Nothing was saved.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def refuse_existing(target: Path) -> None:
    """Raise unless the target is absent, or a folder with nothing of the user's in it."""
    target = target.resolve()
    try:
        is_free = not target.exists() or (target.is_dir() and not _users_files(target))
    except OSError as error:
        raise ExlkitError(f"Cannot write {target}: {error.strerror}.") from None
    if not is_free:
        raise ExlkitError(f"{target} already exists. Choose a new folder, or remove that one.")


def _users_files(target: Path) -> list[Path]:
    # A freshly made ext4 file system has a lost+found.
    return [
        path
        for path in target.iterdir()
        if path.name != "lost+found" and not _is_staging(path, target)
    ]


def _is_staging(path: Path, target: Path) -> bool:
    pattern = rf"\.{re.escape(target.name)}\.[0-9a-f]{{8}}\.partial"
    return re.fullmatch(pattern, path.name) is not None


def _remove_abandoned(target: Path) -> None:
    """Remove the staging folders for this target whose process is gone."""
    from filelock import FileLock

    for folder in (*target.parent.glob(".*.partial"), *target.glob(".*.partial")):
        if not _is_staging(folder, target):
            continue
        try:
            with FileLock(folder / _LOCK, timeout=0):
                pass
        except OSError:  # the lock is held, or the folder is another user's
            continue
        shutil.rmtree(folder, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Put the files on the disk, so that a power cut cannot leave a whole folder of empty ones."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _move_into_place(files: Path, target: Path) -> None:
    if not target.exists():
        files.rename(target)
        return
    moved = []
    try:
        for path in sorted(files.iterdir(), key=lambda path: path.name == _LAST_FILE):
            moved.append(path.rename(target / path.name))
    except BaseException:
        for path in moved:
            path.rename(files / path.name)
        raise
