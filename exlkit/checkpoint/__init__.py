"""Finds, checks, reads and writes model folders."""
