"""exllamav2's generators, on either backend. docs/porting.md shows how to port a program.

Token ids come back as torch tensors once the program has imported torch, and otherwise as NumPy
arrays of the same shape.
"""

from exlkit.compat.dynamic import DynamicGenerator
from exlkit.compat.dynamic_async import DynamicGeneratorAsync, DynamicJobAsync
from exlkit.compat.dynamic_job import DynamicJob
from exlkit.compat.settings import Settings
from exlkit.compat.streaming import StreamingGenerator
from exlkit.compat.tokenizer import Tokenizer
from exlkit.compat.vision import VisionTower

__all__ = [
    "DynamicGenerator",
    "DynamicGeneratorAsync",
    "DynamicJob",
    "DynamicJobAsync",
    "Settings",
    "StreamingGenerator",
    "Tokenizer",
    "VisionTower",
]
