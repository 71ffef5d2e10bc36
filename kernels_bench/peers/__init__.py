"""Other engines, which are timed on the same shapes in turn with exlkit."""
