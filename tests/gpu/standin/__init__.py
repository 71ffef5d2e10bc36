"""What exllamav2's unmodified Python layer needs in order to run on a CPU."""

import importlib.machinery
import sys
import types

from standin import devices, extension, flash


def install(with_flash):
    """Call it before exllamav2 is imported. It cannot be undone."""
    devices.install()
    sys.modules["exllamav2_ext"] = extension
    sys.modules["xformers"] = sys.modules["flash_attn"] = None
    if with_flash:
        sys.modules["flash_attn"] = flash
        kernels = sys.modules["flash_attn_2_cuda"] = types.ModuleType("flash_attn_2_cuda")
        kernels.__spec__ = importlib.machinery.ModuleSpec("flash_attn_2_cuda", None)
