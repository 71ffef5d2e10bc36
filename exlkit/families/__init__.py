"""Turns a config.json into a description of the decoder."""
