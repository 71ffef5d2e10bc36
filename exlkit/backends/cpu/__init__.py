"""Runs a checkpoint on any CPU, through the C++ extension in native/."""
