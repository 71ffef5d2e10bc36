"""Finds a CUDA compiler that matches torch: a system toolkit, or NVIDIA's packages from PyPI."""

import hashlib
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from exlkit.util.errors import BackendError

# NVIDIA's packages for earlier releases of CUDA hold no nvcc.
_FIRST_MAJOR_ON_PYPI = 13
# The parts of NVIDIA's `cuda-toolkit` package that the build needs and torch does not install.
# Unless crt and nvvm are named, pip takes their newest releases, whose output nvcc cannot assemble.
_PYPI_PARTS = "cccl,crt,curand,nvcc,nvvm"


@dataclass(frozen=True, slots=True)
class Toolkit:
    """A folder with `bin/nvcc`, and the major and minor version of that compiler."""

    home: Path
    version: tuple[int, int]
    is_from_pypi: bool

    @property
    def has_headers(self) -> bool:
        """They are missing where `bin/nvcc` is only a link, or a script that calls the real one."""
        return (self.home / "include/cuda_runtime.h").exists()

    def __str__(self) -> str:
        return f"nvcc {self.version[0]}.{self.version[1]} in {self.home}"


def find_toolkit(torch: Any, system_home: str | None) -> Toolkit:
    """Return the toolkit to build with. `system_home` is the one that torch found, if any.

    The compiler must have the major version of torch's CUDA. Of two that do, the one that the user
    named in `CUDA_HOME` wins, then the one with headers, then the one with torch's minor version,
    and then the system's.
    """
    major, minor = (int(number) for number in torch.version.cuda.split(".")[:2])
    candidates = [
        _toolkit_in(system_home, is_from_pypi=False),
        _toolkit_in(_pypi_home(), is_from_pypi=True),
    ]
    found = [toolkit for toolkit in candidates if toolkit is not None]
    matching = [toolkit for toolkit in found if toolkit.version[0] == major]
    if not matching:
        raise BackendError(_no_toolkit_message(torch, found))
    if os.environ.get("CUDA_HOME"):
        return matching[0]
    return max(matching, key=lambda toolkit: (toolkit.has_headers, toolkit.version[1] == minor))


def home_for_builder(toolkit: Toolkit, build_folder: Path) -> Path:
    """Return a folder that torch's builder can use as `CUDA_HOME`.

    Wheels cannot hold links, so NVIDIA's have `libcudart.so.13` but not the `libcudart.so` that the
    linker looks for. For those, this makes a folder of links and leaves the packages untouched.
    """
    if not toolkit.is_from_pypi:
        return toolkit.home
    # Several environments can share one build folder, so each gets its own links.
    digest = hashlib.sha256(os.fsencode(toolkit.home)).hexdigest()[:12]
    home = build_folder / f"cuda-{digest}"
    (home / "lib").mkdir(parents=True, exist_ok=True)
    targets = {
        "bin": "bin",
        "include": "include",
        "lib/libcudart.so": f"lib/libcudart.so.{toolkit.version[0]}",
    }
    for link, target in targets.items():
        with suppress(FileExistsError):
            (home / link).symlink_to(toolkit.home / target)
    return home


def _pypi_home() -> Path | None:
    """Return the folder that NVIDIA's Linux packages share, if their compiler is installed."""
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return None
    for file in files:
        if file.parts[-2:] == ("bin", "nvcc"):
            return Path(file.locate()).parent.parent
    return None


def _toolkit_in(home: str | Path | None, *, is_from_pypi: bool) -> Toolkit | None:
    """Ask the nvcc in `home` for its version. Return None if there is none that runs."""
    if not home:
        return None
    nvcc = shutil.which("nvcc", path=Path(home, "bin"))
    if nvcc is None:
        return None
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    release = re.search(rb"release (\d+)\.(\d+)", banner)
    if release is None:
        return None
    return Toolkit(Path(home), (int(release[1]), int(release[2])), is_from_pypi)


def _no_toolkit_message(torch: Any, found: list[Toolkit]) -> str:
    cuda = torch.version.cuda
    major = int(cuda.partition(".")[0])
    message = f"exllamav2 compiles its kernels, and there is no nvcc for CUDA {major}"
    message += f", which torch {torch.__version__} uses."
    for toolkit in found:
        message += f" There is {toolkit}."
    system_advice = f"the CUDA {cuda} toolkit and set CUDA_HOME to it"
    if major >= _FIRST_MAJOR_ON_PYPI and os.name != "nt":
        command = f'pip install "cuda-toolkit[{_PYPI_PARTS}]=={cuda}.*"'
        return f"{message} Run `{command}`, or install {system_advice}."
    return f"{message} Install {system_advice}, or a prebuilt exllamav2 wheel for this torch."
