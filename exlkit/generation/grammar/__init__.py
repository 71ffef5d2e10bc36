"""Keeps a reply within a JSON Schema, a regular expression, a list or a grammar, by llguidance."""
