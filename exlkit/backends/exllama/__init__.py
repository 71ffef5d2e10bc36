"""Runs a `Decoder` on NVIDIA GPUs, on exllamav2's kernels.

exlkit calls the native kernels itself, and neither uses nor patches exllamav2's model classes.
`placement`, `formats`, `memory` and `library` import neither exllamav2 nor torch, so a split can be
planned on any machine. Import the other modules only after `library.import_exllamav2`.
"""
