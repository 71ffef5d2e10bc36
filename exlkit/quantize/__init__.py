"""Rounds a float model to EXL2 or GPTQ and writes it, which also makes the starter model."""
