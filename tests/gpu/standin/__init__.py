"""Two pretend GPUs, with quick stand-ins for the most common of exllamav2's kernels."""

import importlib.machinery
import sys
import types

from torch.nn.attention import varlen

from standin import devices, extension, flash, graphs

_flash_kernels = types.ModuleType("flash_attn_2_cuda")
_flash_kernels.__spec__ = importlib.machinery.ModuleSpec("flash_attn_2_cuda", None)
_flash_kernels.fwd_kvcache = flash.fwd_kvcache
_FLASH_MODULES = {"flash_attn": flash, "flash_attn_2_cuda": _flash_kernels}


def install(with_flash):
    """Call it before exllamav2 is imported. It cannot be undone."""
    devices.install()
    graphs.install()
    varlen.varlen_attn = flash.varlen_attn
    sys.modules["exllamav2_ext"] = extension
    sys.modules["xformers"] = sys.modules["flash_attn"] = None
    if with_flash:
        sys.modules.update(_FLASH_MODULES)


def offer_flash_attn(monkeypatch):
    """For one test, leave things as exllamav2's import does where flash-attn is installed."""
    from exllamav2 import attn

    for name, module in _FLASH_MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(attn, "flash_attn_with_kvcache", flash.flash_attn_with_kvcache, False)
    for flag in ("paged", "window", "softcap"):
        monkeypatch.setattr(attn, f"has_flash_attn_with_{flag}", True)
