"""Turns a model's name and settings into a description, a memory plan and a running backend."""
