"""Turns chat messages into a prompt, and a reply into its text and tool calls."""
