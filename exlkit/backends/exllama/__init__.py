"""Runs a checkpoint on NVIDIA GPUs through exllamav2.

`formats`, `plan` and `library` import neither it nor torch, so a split can be planned anywhere.
"""
