"""Turns a config.json into a `Decoder`, with one short module for each model family."""
