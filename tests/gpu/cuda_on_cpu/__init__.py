"""exllamav2's own C++ and CUDA, compiled for the CPU against the small CUDA runtime in shim/.

`build` compiles the installed exllamav2, and `extension` puts the result behind the pretend
devices. docs/gpu.md says what this can and cannot show.
"""
