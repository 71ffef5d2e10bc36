"""Sets up torch's extension builder, which exllamav2 calls as it is imported."""

import importlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from exlkit.backends.exllama.cards import architectures_to_build
from exlkit.backends.exllama.toolkit import find_toolkit, home_for_builder
from exlkit.util.errors import BackendError

EXTENSION = "exllamav2_ext"
# exllamav2 is no longer updated, so any later torch may be the one that breaks its C++.
NEWEST_KNOWN_TORCH = (2, 16)

# What the last build was made with, so that a rebuild can be announced too.
_RECIPE_FILE = "exlkit-recipe.txt"
# No one source file takes this long to compile.
_STALE_LOCK_SECONDS = 15 * 60

_log = logging.getLogger(__name__)


@contextmanager
def prepared_builder(torch: Any) -> Iterator[Path]:
    """Give the builder a compiler and the GPUs' architectures for a block, and yield its folder.

    Raises `BackendError` for whatever the builder would fail without, or wait for without end.
    """
    if torch.version.cuda is None:
        raise BackendError(
            f"torch {torch.__version__} was built without CUDA. Uninstall it, and install a CUDA "
            "build as pytorch.org describes."
        )
    builder: Any = importlib.import_module("torch.utils.cpp_extension")
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or architectures_to_build(torch)
    variables = {"TORCH_CUDA_ARCH_LIST": architectures}
    # pip puts ninja beside a Python that may not be on the path. Always take that one, since a
    # ninja that finds the log of another version compiles everything again.
    python_folder = str(Path(sys.executable).parent)
    own_ninja = shutil.which("ninja", path=python_folder)
    if own_ninja is not None and own_ninja != shutil.which("ninja"):
        variables["PATH"] = os.pathsep.join([python_folder, *os.get_exec_path()])
    toolkit = find_toolkit(torch, builder.CUDA_HOME)
    _require_host_compiler()

    try:
        folder = Path(builder._get_build_directory(EXTENSION, False))
        home = home_for_builder(toolkit, folder)
        is_locked = _is_locked(builder, folder)
    except OSError as error:
        raise BackendError(
            f"exllamav2's kernels cannot be built in their folder: {error}. "
            "Set TORCH_EXTENSIONS_DIR to one that you can write to."
        ) from None
    recipe = f"torch {torch.__version__}, {toolkit}, architectures {architectures}"
    if not is_locked and not _is_built(folder, recipe):
        _log.warning(
            "Compiling exllamav2's CUDA kernels into %s, with %s. "
            "This happens once, and takes minutes.",
            folder,
            toolkit,
        )
        if is_untried(torch):
            _log.warning("%s", untried_notice(torch))

    system_home = builder.CUDA_HOME
    builder.CUDA_HOME = str(home)  # The builder reads the variable only as it is imported.
    try:
        with _environment(variables):
            yield folder
    finally:
        builder.CUDA_HOME = system_home
    with suppress(OSError):
        (folder / _RECIPE_FILE).write_bytes(os.fsencode(recipe))


def is_untried(torch: Any) -> bool:
    """Return whether torch is newer than any that exllamav2's kernels are known to build with."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) > NEWEST_KNOWN_TORCH


def untried_notice(torch: Any) -> str:
    major, minor = NEWEST_KNOWN_TORCH
    return (
        f"exllamav2's kernels are known to build with torch up to {major}.{minor}, and this is "
        f'{torch.__version__}. If they fail, run: pip install "torch=={major}.{minor}.*"'
    )


def _require_host_compiler() -> None:
    if sys.platform == "win32":  # There exllamav2 looks for Visual Studio itself.
        return
    if not os.environ.get("CXX") and not shutil.which("c++"):
        raise BackendError(
            "exllamav2 compiles its kernels, and there is no C++ compiler. Install g++."
        )


def _is_built(folder: Path, recipe: str) -> bool:
    """Return whether the builder will probably find nothing to do. It decides that for itself."""
    if not any(path.suffix in (".so", ".pyd") for path in folder.iterdir()):
        return False
    try:
        return (folder / _RECIPE_FILE).read_bytes() == os.fsencode(recipe)
    except OSError:  # Another program made the build.
        return True


def _is_locked(builder: Any, folder: Path) -> bool:
    """Return whether another process is building, and say so, since the builder waits silently."""
    lock = folder / "lock"
    if not lock.exists():
        return False

    if hasattr(builder, "FileBaton"):
        # Up to torch 2.13 the file itself is the lock, and a build that is killed leaves it behind.
        idle_seconds = time.time() - max(path.stat().st_mtime for path in folder.iterdir())
        if idle_seconds > _STALE_LOCK_SECONDS:
            raise BackendError(
                f"A build of exllamav2's kernels stopped {idle_seconds / 60:.0f} minutes ago and "
                f"left its lock. Delete {lock} and try again."
            )
        _log.warning(
            "Waiting for another build of exllamav2's kernels. If none is running, delete %s", lock
        )
        return True

    # From torch 2.14 the file always stays, and the system releases the lock of a dead process.
    try:
        with builder.FileLock(lock, timeout=0):
            return False
    except TimeoutError:
        _log.warning("Waiting for another process to finish building exllamav2's kernels.")
        return True


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block, so that the program's other builds do not see them."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
