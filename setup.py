"""Builds the CPU extension. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

NATIVE = Path("exlkit/backends/cpu/native")

# Without contraction the compiler cannot round one row differently in two copies of a loop.
FLAGS = ["/O2", "/fp:precise"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]
THREADS = [] if sys.platform == "win32" else ["-pthread"]

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "exlkit.backends.cpu._native",
            sources=sorted(path.as_posix() for path in NATIVE.rglob("*.cpp")),
            depends=sorted(path.as_posix() for path in NATIVE.rglob("*.h")),
            cxx_std=17,
            extra_compile_args=FLAGS + THREADS,
            extra_link_args=THREADS,
            # The package installs without a compiler; the CPU backend then says what is missing.
            optional=True,
        )
    ]
)
