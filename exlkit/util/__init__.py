"""Errors, files, keywords and progress bars, which every other package may use."""
