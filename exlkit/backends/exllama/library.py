"""Finds out whether exllamav2 can run here, and imports it. Each failure comes with its fix."""

import ctypes
import importlib
import importlib.util
import re
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from exlkit.backends.exllama.build import EXTENSION, is_untried, prepared_builder, untried_notice
from exlkit.util.errors import BackendError, errors_as
from exlkit.util.extras import import_extra

VERSION = "0.3.2"
INSTALL = '".[cuda]"'

_PURPOSE = "The exllamav2 backend"
# How compilers, the linker and the shell report a fault. Commands and warnings are left out.
_FAULT_LINE = re.compile(r"\b(error|fatal|killed|cannot find|undefined)\b", re.IGNORECASE)
_NINJA_COMMAND = re.compile(r"\[\d+/\d+\] | -DTORCH_EXTENSION_NAME=")
_MAX_FAULT_LINES = 6
_MAX_DETAIL_CHARACTERS = 2000


def has_nvidia_gpu() -> bool:
    """Return whether the driver sees a GPU. This does not import torch, which takes seconds."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return True
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    # The driver's calls return 0 for success.
    if driver.cuInit(0) != 0:
        return False
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return False
    return count.value > 0


def import_exllamav2() -> Any:
    """Return the `exllamav2` module, compiling its kernels first if they are not built yet.

    Raises `BackendError`, with advice, if there is no usable GPU or the import fails.
    """
    with errors_as(BackendError):
        torch = import_extra("torch", _PURPOSE, INSTALL)
        if not torch.cuda.is_available():
            raise BackendError(_why_no_device(torch))
        exllamav2 = sys.modules.get("exllamav2") or build_and_import(torch)
    if exllamav2.__version__ != VERSION:
        raise BackendError(
            f"exllamav2 {exllamav2.__version__} is installed, and exlkit depends on the workings "
            f"of {VERSION}. Run: pip install exllamav2=={VERSION}"
        )
    return exllamav2


def build_and_import(torch: Any) -> Any:
    """Import exllamav2 for the first time. With `TORCH_CUDA_ARCH_LIST` set, this needs no GPU."""
    if importlib.util.find_spec("exllamav2") is None:
        import_extra("exllamav2", _PURPOSE, INSTALL)  # This raises, with the command to install it.
    is_prebuilt = EXTENSION in sys.modules or importlib.util.find_spec(EXTENSION) is not None
    threads = torch.get_num_threads()
    with nullcontext() if is_prebuilt else prepared_builder(torch) as build_folder:
        try:
            # exllamav2 reports its progress on stdout, where it would mix with a reply.
            with redirect_stdout(sys.stderr):
                return importlib.import_module("exllamav2")
        except Exception as error:  # OSError, NameError and RuntimeError all occur.
            raise BackendError(explain_failure(error, torch, build_folder)) from error
        finally:
            torch.set_num_threads(threads)  # exllamav2 sets this to 1 for the whole process.


def explain_failure(error: Exception, torch: Any, build_folder: Path | None) -> str:
    """Return the message for a failed import. `build_folder` is None for prebuilt kernels."""
    output = str(error)
    lines = [line.strip() for line in output.splitlines() if not _NINJA_COMMAND.search(line)]
    faults = [line for line in lines if _FAULT_LINE.search(line)]
    detail = "\n".join(faults[:_MAX_FAULT_LINES]) if faults else output
    advice = _advice(error, detail, torch, build_folder)
    detail = detail[:_MAX_DETAIL_CHARACTERS]
    return f"exllamav2 cannot be imported. {advice}\n{type(error).__name__}: {detail}"


def _advice(error: Exception, detail: str, torch: Any, build_folder: Path | None) -> str:
    installed = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    for package in ("flash_attn", "xformers"):
        if package in detail:
            return (
                f"{package} does not match {installed}. Reinstall or remove it, or set "
                f"EXLLAMA_NO_{package.upper()}=1; exlkit runs without it."
            )
    if isinstance(error, ModuleNotFoundError):
        return f"In exlkit's folder, run: pip install {INSTALL}"
    if build_folder is None:
        return (
            f"Its prebuilt kernels do not match {installed}. Install a wheel made for that, or "
            f"`pip install --force-reinstall --no-deps exllamav2=={VERSION}` to compile them here."
        )
    if "Unsupported gpu architecture" in detail or "Unknown CUDA arch" in detail:
        return (
            "The compiler does not know one of the GPU architectures. Unset TORCH_CUDA_ARCH_LIST, "
            "or set it to the compute capability of the cards to use, such as 8.6."
        )
    if "unsupported GNU version" in detail:
        return "This g++ is too new for nvcc. Install an older one, and name it in CC and CXX."
    if "Killed" in detail:
        return "The compiler was killed, most likely for lack of memory. Set MAX_JOBS=2 and retry."
    if re.search(r"(cuda|cublas|curand|cusparse|cusolver|nv/)\S*: No such file", detail):
        return (
            "The CUDA toolkit lacks a header. Set CUDA_HOME to a whole toolkit, or unset it and, "
            f"in exlkit's folder, run: pip install {INSTALL}"
        )
    advice = (
        f"Its kernels did not build or load with {installed}. Delete {build_folder} and try again."
    )
    return f"{advice} {untried_notice(torch)}" if is_untried(torch) else advice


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
