"""The exllamav2 backend, on pretend or real devices. Run it in a process of its own."""

import gc
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import reference  # transformers looks at the devices as it is imported, so that comes first
import standin
import torch
from cuda_on_cpu import extension as compiled

import exlkit
from exlkit.backends.exllama.library import import_exllamav2


@pytest.fixture(scope="session", autouse=True)
def devices(pytestconfig):
    kind = pytestconfig.getoption("--devices")
    if kind != "real":
        reference.transformers.LlamaForCausalLM  # noqa: B018 (it imports lazily)
        standin.install(with_flash=kind == "pretend-flash")
        if module := pytestconfig.getoption("--kernels"):
            compiled.install(str(Path(module).resolve()))
    import_exllamav2()
    gc.freeze()  # or each of `allocated`'s collections would walk all of torch and transformers
    return kind


@pytest.fixture
def pretend(devices):
    if devices == "real":
        pytest.skip("it reaches into the pretend devices")
    return standin


@pytest.fixture
def real_kernels(devices, pytestconfig):
    if devices != "real" and not pytestconfig.getoption("--kernels"):
        pytest.skip("it needs exllamav2's own kernels: make kernel-check")


@pytest.fixture
def use_attention(devices, monkeypatch):
    """Returns a function that leaves the named attention the best that the next load can find."""
    from exllamav2 import attn

    from exlkit.backends.exllama.attention import _find_varlen_kernel

    def use(name):
        if name == "torch paged attention" and _find_varlen_kernel() is None:
            pytest.skip(f"not run: torch {torch.__version__} has no paged attention")
        if name == "flash-attn" and devices != "real":
            standin.offer_flash_attn(monkeypatch)
        elif name == "flash-attn" and not attn.has_flash_attn_with_paged:
            pytest.skip("not run: flash-attn is not installed")
        elif name != "flash-attn":
            monkeypatch.setattr(attn, "has_flash_attn_with_paged", False)
        if name == "torch attention":
            monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", None)

    return use


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("not run: splitting needs two GPUs")


def allocated():
    gc.collect()
    if hasattr(torch._C, "_cuda_clearCublasWorkspaces"):  # torch keeps these for the process
        torch._C._cuda_clearCublasWorkspaces()
    return [torch.cuda.memory_allocated(device) for device in range(torch.cuda.device_count())]


@pytest.fixture
def load():
    """Loads on the GPUs, and checks afterwards that all memory and handles came back."""

    @contextmanager
    def loading(folder, **settings):
        before, handles = allocated(), len(standin.extension.handles)
        with exlkit.load(folder, backend="exllamav2", **settings) as model:
            assert sum(allocated()) > sum(before)
            yield model
        assert allocated() == before and len(standin.extension.handles) == handles

    return loading
