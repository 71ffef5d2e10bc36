"""Finds out whether exllamav2 can run here, and imports it. Each failure comes with its fix."""

import ctypes
import importlib
import importlib.util
import logging
import os
import shutil
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra

VERSION = "0.3.2"
INSTALL = '".[cuda]"'

_EXTENSION = "exllamav2_ext"
# No one source file takes this long to compile.
_STALE_LOCK_SECONDS = 15 * 60

_log = logging.getLogger(__name__)


def has_nvidia_gpu() -> bool:
    """Asks the driver, which takes no time where there is none. Importing torch takes seconds."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return True
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)


def import_exllamav2() -> Any:
    torch = import_extra("torch", "The exllamav2 backend", INSTALL)
    if not torch.cuda.is_available():
        raise ExlkitError(_why_no_device(torch))
    exllamav2 = sys.modules.get("exllamav2") or _first_import(torch)
    if exllamav2.__version__ != VERSION:
        raise ExlkitError(
            f"exllamav2 {exllamav2.__version__} is installed, and exlkit depends on the workings "
            f"of {VERSION}. Run: pip install exllamav2=={VERSION}"
        )
    return exllamav2


def _why_no_device(torch: Any) -> str:
    if not has_nvidia_gpu():
        return (
            "The exllamav2 backend found no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA. Uninstall it, and install a CUDA "
            "build as pytorch.org describes."
        )
    return (
        f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and cannot use "
        "this one. Update the driver, or install a torch built for the CUDA that nvidia-smi shows."
    )


def _first_import(torch: Any) -> Any:
    if importlib.util.find_spec("exllamav2") is None:
        import_extra("exllamav2", "The exllamav2 backend", INSTALL)
    build_folder = None
    if _EXTENSION not in sys.modules and importlib.util.find_spec(_EXTENSION) is None:
        build_folder = prepare_build(torch)
    threads = torch.get_num_threads()
    try:
        with redirect_stdout(sys.stderr):  # it reports there, where a reply belongs
            return importlib.import_module("exllamav2")
    except Exception as error:  # OSError, NameError and RuntimeError all occur
        raise ExlkitError(explain_failure(error, torch, build_folder)) from error
    finally:
        torch.set_num_threads(threads)  # which it sets to 1 for the whole process


def prepare_build(torch: Any) -> Path:
    """Checks for what torch's builder would fail without, or wait for without end."""
    builder = importlib.import_module("torch.utils.cpp_extension")
    compiler = builder.CUDA_HOME and shutil.which("nvcc", path=str(Path(builder.CUDA_HOME, "bin")))
    if not compiler:
        raise ExlkitError(
            f"exllamav2 compiles its kernels, and there is no nvcc. Install the CUDA "
            f"{torch.version.cuda} toolkit and set CUDA_HOME to it, or install a prebuilt "
            f"exllamav2 {VERSION} wheel for torch {torch.__version__}."
        )
    if not shutil.which("ninja"):  # pip puts it beside a Python that may not be on the path
        os.environ["PATH"] = (
            f"{os.environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
        )
    folder = Path(builder._get_build_directory(_EXTENSION, False))
    if (lock := folder / "lock").exists():
        idle = time.time() - max(path.stat().st_mtime for path in folder.iterdir())
        if idle > _STALE_LOCK_SECONDS:
            raise ExlkitError(
                f"A build of exllamav2's kernels stopped {idle / 60:.0f} minutes ago and left its "
                f"lock. Delete {lock} and try again."
            )
        _log.warning(
            "Waiting for another build of exllamav2's kernels. If none is running, delete %s", lock
        )
    elif not any(path.suffix in (".so", ".pyd") for path in folder.iterdir()):
        _log.warning(
            "Compiling exllamav2's CUDA kernels into %s. This happens once, and takes minutes.",
            folder,
        )
    return folder


def explain_failure(error: Exception, torch: Any, build_folder: Path | None) -> str:
    message = str(error)
    installed = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    if "flash_attn" in message or "xformers" in message:
        name = "flash_attn" if "flash_attn" in message else "xformers"
        fix = (
            f"{name} does not match {installed}. Reinstall or remove it, or set "
            f"EXLLAMA_NO_{name.upper()}=1; exlkit runs without it."
        )
    elif isinstance(error, ModuleNotFoundError):
        fix = f"In exlkit's folder, run: pip install {INSTALL}"
    elif build_folder is None:
        fix = (
            f"Its prebuilt kernels do not match {installed}. Install a wheel made for that, or "
            f"`pip install --force-reinstall --no-deps exllamav2=={VERSION}` to compile them here."
        )
    else:
        fix = (
            f"Its kernels did not build or load. Check that `nvcc --version` has the major version "
            f"of {installed}, then delete {build_folder} and try again."
        )
    faults = [line.strip() for line in message.splitlines() if "error" in line.lower()]
    detail = "\n".join(faults[:6] or [message])[:2000]
    return f"exllamav2 cannot be imported. {fix}\n{type(error).__name__}: {detail}"
