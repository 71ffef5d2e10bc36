"""The path from an installed exllamav2 to its compiled kernels, with no GPU and no real nvcc."""

import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch
from helpers import GPTQ, ROOT
from torch.utils import cpp_extension

import exlkit
from exlkit import BackendError, ExlkitError
from exlkit.backends.exllama import library
from exlkit.backends.exllama.build import NEWEST_KNOWN_TORCH, prepared_builder
from exlkit.backends.exllama.cards import architectures_to_build, unusable_reason
from exlkit.loading import backend_choice

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


def torch_with(*cards, version="2.14.0", cuda="13.2"):
    """What exlkit asks of a CUDA build of torch, on a machine with cards of these capabilities."""
    devices = SimpleNamespace(
        device_count=lambda: len(cards),
        get_device_capability=cards.__getitem__,
        get_device_name=lambda device: f"Card {device}",
        get_arch_list=lambda: CUDA_13_ARCHITECTURES,
    )
    return SimpleNamespace(__version__=version, version=SimpleNamespace(cuda=cuda), cuda=devices)


def write_nvcc(home, version):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.1'\n")
    nvcc.chmod(0o755)
    (home / "include").mkdir()
    (home / "include/cuda_runtime.h").touch()
    return home


@pytest.fixture
def system_home(tmp_path, monkeypatch):
    """Where torch believes that the toolkit is. It starts empty, as does the build folder."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path / "system"))
    return tmp_path / "system"


@pytest.fixture
def pypi_home(tmp_path, monkeypatch):
    """NVIDIA's packages for CUDA 13.2, laid out as pip installs them."""
    site = tmp_path / "site-packages"
    home = write_nvcc(site / "nvidia/cu13", "13.2")
    (home / "lib").mkdir()
    record = site / "nvidia_cuda_nvcc-13.2.86.dist-info/RECORD"
    record.parent.mkdir()
    record.write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(site)
    return home


def compiler_in_use():
    return Path(cpp_extension.CUDA_HOME, "bin/nvcc").resolve()


def test_with_only_a_driver_the_compiler_comes_from_pypi(system_home, pypi_home, tmp_path, caplog):
    compile_empty = ["c++", "-shared", "-x", "c++", os.devnull, "-o"]
    subprocess.run([*compile_empty, pypi_home / "lib/libcudart.so.13"], check=True)
    with prepared_builder(torch_with((8, 6))):
        assert compiler_in_use() == pypi_home / "bin/nvcc"
        libraries = Path(cpp_extension.CUDA_HOME, "lib")
        subprocess.run(
            [*compile_empty, tmp_path / "a.so", f"-L{libraries}", "-lcudart"], check=True
        )
        assert (libraries / "libcudart.so").exists()
    assert f"with nvcc 13.2 in {pypi_home}" in caplog.text
    assert str(system_home) == cpp_extension.CUDA_HOME
    assert [path.name for path in (pypi_home / "lib").iterdir()] == ["libcudart.so.13"]


def test_make_run_installs_that_compiler_where_the_driver_lists_a_gpu(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A card (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "run", f"VENV={tmp_path / 'venv'}"]
    steps = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert steps.index('["cuda"]') < steps.index("exlkit generate")


def test_the_extra_and_the_advice_name_every_part_of_the_compiler(system_home):
    """A part that is left out is not pinned, and nvcc 13.0 cannot assemble NVVM 13.5's output."""
    parts = "cuda-toolkit[cccl,crt,curand,nvcc,nvvm]"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert parts in " ".join(project["optional-dependencies"]["cuda"])
    with (
        pytest.raises(BackendError, match=re.escape(f'pip install "{parts}==14.0.*"')),
        prepared_builder(torch_with((8, 6), cuda="14.0")),
    ):
        pass


@pytest.mark.parametrize(
    ("system_version", "is_named", "uses_system"),
    [
        ("12.4", False, False),
        ("12.4", True, False),
        ("13.0", False, False),
        ("13.0", True, True),
        ("13.2", False, True),
    ],
)
def test_the_toolkit_that_matches_torch_is_chosen(
    system_version, is_named, uses_system, system_home, pypi_home, monkeypatch
):
    write_nvcc(system_home, system_version)
    if is_named:
        monkeypatch.setenv("CUDA_HOME", str(system_home))
    with prepared_builder(torch_with((8, 6))):
        assert compiler_in_use() == (system_home if uses_system else pypi_home) / "bin/nvcc"


def test_a_link_to_nvcc_is_not_taken_for_a_toolkit(system_home, pypi_home):
    """With /usr/local/bin/nvcc on the path, torch believes that the toolkit is /usr/local."""
    write_nvcc(system_home, "13.2")
    shutil.rmtree(system_home / "include")
    with prepared_builder(torch_with((8, 6))):
        assert compiler_in_use() == pypi_home / "bin/nvcc"


def test_ninja_is_the_same_whether_or_not_the_environment_is_active(
    system_home, tmp_path, monkeypatch
):
    write_nvcc(system_home, "13.2")
    for folder in ("venv", "usr"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ninja").touch(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    monkeypatch.setenv("PATH", str(tmp_path / "usr"), prepend=os.pathsep)
    with prepared_builder(torch_with((8, 6))):
        assert shutil.which("ninja") == str(tmp_path / "venv/ninja")
    assert shutil.which("ninja") == str(tmp_path / "usr/ninja")


def test_a_missing_compiler_is_explained(system_home, pypi_home):
    write_nvcc(system_home, "11.8")
    with (
        pytest.raises(BackendError, match=r"no nvcc for CUDA 12.*nvcc 11\.8 in.*12\.6.*CUDA_HOME"),
        prepared_builder(torch_with((8, 6), cuda="12.6")),
    ):
        pass


def test_an_old_display_card_does_not_stop_the_build(system_home, monkeypatch):
    write_nvcc(system_home, "13.2")
    machine = torch_with((6, 1), (8, 9), (9, 0))
    with prepared_builder(machine):
        assert os.environ["TORCH_CUDA_ARCH_LIST"] == "8.9;9.0+PTX"
        assert len(cpp_extension._get_cuda_arch_flags()) == 3
    assert "TORCH_CUDA_ARCH_LIST" not in os.environ
    assert "GPU 0 (Card 0) has compute capability 6.1" in unusable_reason(machine, 0)
    assert unusable_reason(machine, 1) is None

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.9")
    with prepared_builder(machine):
        assert os.environ["TORCH_CUDA_ARCH_LIST"] == "8.9"


def test_cards_that_torch_has_no_machine_code_for():
    assert architectures_to_build(torch_with((13, 0))) == "12.0+PTX"
    with pytest.raises(BackendError, match=r"7\.0, and torch 2\.14\.0 has .* sm_75.*CUDA 12\.6"):
        architectures_to_build(torch_with((7, 0)))


def prepare(version="2.14.0"):
    with prepared_builder(torch_with((8, 6), version=version)) as folder:
        return folder


def test_up_to_torch_2_13_a_lock_file_means_a_build(system_home, monkeypatch, caplog):
    write_nvcc(system_home, "13.2")
    monkeypatch.setattr(cpp_extension, "FileBaton", object, raising=False)
    lock = prepare() / "lock"
    assert "Compiling exllamav2's CUDA kernels" in caplog.text
    lock.touch()
    prepare()
    assert "Waiting for another build" in caplog.text
    for path in lock.parent.iterdir():
        os.utime(path, (0, time.time() - 3600))
    with pytest.raises(BackendError, match=f"60 minutes ago.*Delete {lock}"):
        prepare()


def test_from_torch_2_14_the_lock_file_of_a_finished_build_means_nothing(
    system_home, monkeypatch, caplog
):
    write_nvcc(system_home, "13.2")
    monkeypatch.delattr(cpp_extension, "FileBaton", raising=False)
    monkeypatch.setattr(cpp_extension, "FileLock", filelock.FileLock, raising=False)
    folder = prepare()
    for name in ("lock", "exllamav2_ext.so"):
        (folder / name).touch()
        os.utime(folder / name, (0, time.time() - 3600))
    caplog.clear()
    prepare()
    assert caplog.text == ""
    with filelock.FileLock(folder / "lock"):
        prepare()
    assert "Waiting for another process" in caplog.text


def test_an_hour_after_a_real_build_nothing_is_in_the_way(system_home, tmp_path, caplog):
    """This runs the installed torch's own builder, whichever kind of lock it has."""
    write_nvcc(system_home, "13.2")
    (source := tmp_path / "one_line.cpp").write_text("int one_line() { return 1; }")
    with prepared_builder(torch_with((8, 6))) as folder:
        cpp_extension.load("exllamav2_ext", [str(source)], is_python_module=False)
    for path in folder.iterdir():
        os.utime(path, (0, time.time() - 3600))
    caplog.clear()
    prepare()
    assert caplog.text == ""


def test_a_torch_beyond_those_known_gets_a_warning_until_it_has_built(system_home, caplog):
    write_nvcc(system_home, "13.2")
    major, minor = NEWEST_KNOWN_TORCH
    folder = prepare(f"{major}.{minor}.9+cu132")
    (folder / "exllamav2_ext.so").touch()
    assert "known to build" not in caplog.text
    prepare(f"{major}.{minor + 1}.0")
    assert f"known to build with torch up to {major}.{minor}" in caplog.text
    caplog.clear()
    prepare(f"{major}.{minor + 1}.0")
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("nvcc fatal   : Unsupported gpu architecture 'compute_61'", "TORCH_CUDA_ARCH_LIST"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS"),
        ("quantize.cu:3:10: fatal error: curand_kernel.h: No such file", "lacks a header"),
        ("host_config.h:143:2: error: #error -- unsupported GNU version!", "CC and CXX"),
        ("/usr/bin/ld: cannot find -lcudart", "known to build with torch up to"),
    ],
)
def test_a_failed_build_shows_the_compilers_own_line(fault, advice, tmp_path):
    command = "nvcc -DTORCH_EXTENSION_NAME=exllamav2_ext " + "-isystem /some/folder " * 200
    output = f"Error building extension 'exllamav2_ext': [1/48] {command}\n{command}\n{fault}\n"
    message = library.explain_failure(RuntimeError(output), torch_with(version="3.0.0"), tmp_path)
    assert fault in message and advice in message and "-isystem" not in message


def test_a_gpu_that_cannot_be_used_is_explained(monkeypatch, caplog):
    for module in (library, backend_choice):
        monkeypatch.setattr(module, "has_nvidia_gpu", lambda: True)
    monkeypatch.setitem(sys.modules, "torch", None)
    with exlkit.load(GPTQ, gpu_split="auto") as model:
        assert model.backend.startswith("cpu")
    assert re.search(r'NVIDIA GPU, but .* pip install "\.\[cuda\]"', caplog.text)


def test_an_extension_built_for_another_torch_is_explained(tmp_path, monkeypatch, capsys):
    (tmp_path / "exllamav2_ext.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(ExlkitError, match=r"(?s)do not match torch 2.*undefined symbol"):
        exlkit.load(GPTQ, backend="exllamav2")
    assert capsys.readouterr().out == ""
    broken = ImportError("flash_attn_2_cuda.so: undefined symbol")
    assert "EXLLAMA_NO_FLASH_ATTN=1" in library.explain_failure(broken, torch, None)
    monkeypatch.setitem(sys.modules, "exllamav2", SimpleNamespace(__version__="0.2.8"))
    with pytest.raises(ExlkitError, match=r"exllamav2==0\.3\.2"):
        library.import_exllamav2()
