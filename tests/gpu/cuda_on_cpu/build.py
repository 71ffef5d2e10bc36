"""Compiles the installed exllamav2's extension for the CPU, into FOLDER/VARIANT.so."""

import argparse
import importlib.util
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SHIM = Path(__file__).resolve().parent / "shim"

# exlkit never reaches the quantiser, or the cache's defragmentation.
LEFT_OUT = {"ext_quant.cpp", "quantize_func.cpp", "quantize.cu", "pack_tensor.cu"}
UNBOUND = r"pack_\w+|quantize\w*|sim_anneal|cache_rotate"

REWRITES = [
    (r"(\w+(?:<[^<>]*>)?)<<<(.*?)>>>", r'cpu_cuda::launch("\1 in " __FILE_NAME__, \1, \2)'),
    (r"<ATen/cuda/CUDAContext.h>|<c10/cuda/CUDAGuard.h>", "<torch_cuda.h>"),
    # To torch every tensor is on the CPU, so the shim is asked for a tensor's device.
    (r"(\w+(?:\[[^]]*\])?)\.device\(\)\.index\(\)", r"cpu_cuda::device_index(\1)"),
    (r"device_guard\(device_of\(", "device_guard(cpu_cuda::device_index("),
    (rf'm\.def\("(?:{UNBOUND})".*', ""),
    (r"(?ms)^void cache_rotate\s*\(.*?^(?:\);|\})|#include <ATen/Tensor.h>", ""),
]

# All but the full variant keep only the general EXL2 kernel, of which the others are subsets.
SPECIALISED_GEMMS = r"case 0b\d+: return gemm_half_q_half_kernel.*", ""

COMMON = (
    f"-std=c++20 -w -fPIC -fvisibility=hidden -fno-strict-aliasing -mavx2 -mf16c -mfma -I{SHIM}"
)
# Architecture 700 has no inline PTX. Helpers stay out of line, to be shared by 516 gemm kernels.
KERNELS = "-x c++ -std=c++17 -D__CUDACC__ -D__CUDA_ARCH__=700 -O1 -fno-inline-functions-called-once"
# Fibers have stacks that ASan does not know of.
SANITIZERS = "-g1 -fsanitize=address,alignment -fno-sanitize-recover=all --param=asan-stack=0"


def obstacle():
    """Return why this machine cannot run the build, or None."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return f"it needs x86-64 Linux, and this is {platform.machine()} {platform.system()}"
    missing = {"avx2", "f16c", "fma"} - set(Path("/proc/cpuinfo").read_text().split())
    return f"this processor lacks {', '.join(sorted(missing))}" if missing else None


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def write(path, text):
    """Leaves an unchanged file alone, so that make does not compile it again."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def copy_sources(target, rewrites):
    origin = package_folder("exllamav2") / "exllamav2_ext"
    for path in origin.rglob("*.*"):
        text = path.read_text(encoding="utf-8")
        for pattern, replacement in rewrites:
            text = re.sub(pattern, replacement, text)
        if path.suffix == ".h":  # the host code becomes one unit
            text = "#pragma once\n#line 1\n" + text
        if path.name not in LEFT_OUT:
            write(target / path.relative_to(origin), text)


def units(folder, variant):
    """Return the source and flags of each object file."""
    source, torch = folder / "source", package_folder("torch")
    copy_sources(source, REWRITES)

    def joined(name, *patterns):
        paths = [path for pattern in patterns for path in sorted(source.glob(pattern))]
        write(folder / name, "".join(f'#include "{path}"\n' for path in paths))
        return folder / name

    includes = [torch / "include", torch / "include/torch/csrc/api/include"]
    includes += [sysconfig.get_path("include")]
    host = "-O0 -DTORCH_EXTENSION_NAME=exllamav2_ext " + " ".join(f"-isystem {x}" for x in includes)
    found = {"host.o": (joined("host.cpp", "ext_*.cpp", "cpp/generator.cpp"), host)}
    for name in ("sampling", "sampling_avx2", "profiling"):
        found[f"{name}.o"] = source / f"cpp/{name}.cpp", "-O1"
    flags = f"{KERNELS} {SANITIZERS}" if variant == "sanitized" else KERNELS
    if variant != "full":
        source = folder / "general_source"
        copy_sources(source, [*REWRITES, SPECIALISED_GEMMS])
    found[f"{variant}_gemms.o"] = joined(f"{variant}_gemms.cu", "cuda/comp_units/*.cu"), flags
    for path in sorted(source.glob("cuda/*.cu")):
        found[f"{variant}_{path.stem}.o"] = path, flags
    for path in SHIM.glob("*.cpp"):
        found[path.stem + ".o"] = path, "-O2"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variant", choices=["full", "quick", "sanitized"], default="full")
    parser.add_argument("--obstacle", action="store_true", help="only print why it cannot run here")
    parser.add_argument("--jobs", default="2")
    options = parser.parse_args()
    if options.obstacle:
        print(obstacle() or "")
        return
    if obstacle():
        sys.exit(f"exllamav2's kernels cannot be built for this CPU: {obstacle()}.")
    folder = options.folder.resolve()
    objects = units(folder, options.variant)
    module = f"{options.variant}.so"
    libraries = package_folder("torch") / "lib"
    link = f"-L{libraries} -Wl,-rpath,{libraries} -ltorch_python -ltorch_cpu -lc10"
    if options.variant == "sanitized":
        link += f" {SANITIZERS}"
    rules = [f"{module}: {' '.join(objects)}\n\t$(CXX) -shared $^ {link} -o $@"]
    for name, (path, flags) in objects.items():
        rules.append(f"{name}: {path}\n\t$(CXX) {COMMON} {flags} -MMD -c $< -o $@")
    write(folder / f"{module}.mk", "\n".join([*rules, "-include *.d", ""]))
    subprocess.run(
        ["make", "-sk", "-j", options.jobs, "-f", f"{module}.mk"], cwd=folder, check=True
    )
    print(folder / module)


if __name__ == "__main__":
    main()
