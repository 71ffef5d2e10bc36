"""Backends turn tokens into logits, and do nothing else."""
