"""exllamav2's streaming-generator calls, on either backend. docs/gpu.md shows a port.

Token ids come back as torch tensors once the program has imported torch, and otherwise as NumPy
arrays of the same shape.
"""

from exlkit.compat.settings import Settings
from exlkit.compat.streaming import StreamingGenerator

__all__ = ["Settings", "StreamingGenerator"]
